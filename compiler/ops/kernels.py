"""Third-party code as functional ops: a Function's forward, its backward, or a custom op that is not pure.

    kernel([operands], [the dims of all results], *numbers, donated=[...])  ->  [results]

The code writes only to copies of its operands, unless they are `donated`, and the results share no memory.
A Function's forward also gives a *context*, a placeholder tensor that carries its `ctx` to its backward. That
tensor's size is the memory that the `ctx` holds, so plans count it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import WriteWatch
from shardfx.compiler.ir.graph import is_getitem
from shardfx.compiler.ir.library import define
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ops.functions import (
    Invocation,
    StoredContext,
    dense_strides,
    is_dense,
    run_backward,
    run_forward,
)
from shardfx.compiler.torch_private import OpOverload, storage_id

NAMESPACE = "shardfx_kernels"
KERNELS: dict[Any, Kernel] = {}  # by op
_WATCH = WriteWatch()  # for the writes that trial runs have missed


class Form(NamedTuple):
    """All of a result's type but its sizes."""

    dtype: torch.dtype
    order: tuple[int, ...]  # of the dims in memory


class Draws(NamedTuple):
    """Where the code takes random numbers from."""

    from_torch: bool = False  # then a last operand seeds torch's generators
    from_elsewhere: bool = False  # then a second run would give other results


class Terms(NamedTuple):
    """A user's rule, with one term for each operand and result other than the context."""

    text: str  # as it was registered
    operands: tuple[str, ...]
    results: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    """A custom op that writes or draws. Its results are its own, and then the written operands."""

    invocation: Invocation
    orders: tuple[tuple[int, ...] | None, ...]  # of the operands as traced, where they were dense
    results: tuple[Form, ...]
    written: tuple[int, ...]  # the operands that the code writes to
    returned: tuple[int, ...]  # those of them that are added to the results
    draws: Draws
    terms: Terms | None

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.invocation.target.__name__.partition(".")[0])

    def __call__(
        self, tensors: list[Tensor], sizes: list[int], *numbers: Any, donated: Sequence[int] = ()
    ) -> list[Tensor]:
        operands = [self._prepared(at, tensors[at], at in donated) for at in range(len(self.orders))]
        watched = [
            (tensor, _WATCH.before(tensor)) for at, tensor in enumerate(operands) if at not in self.written
        ]
        with _seeded(tensors[-1]) if self.draws.from_torch else contextlib.nullcontext():
            results = self.run(operands, numbers, tensors[len(operands) :], sizes)
        message = (
            f"{self.name} overwrote an argument, which it did not do in its trial runs. Make it write to a "
            "clone(), or have forward pass the argument to ctx.mark_dirty."
        )
        if any(before and _WATCH.has_changed(tensor, before, message) for tensor, before in watched):
            raise RunError(message)
        return results

    def run(
        self, operands: list[Tensor], numbers: Sequence[Any], rest: list[Tensor], sizes: list[int]
    ) -> list[Tensor]:
        args, kwargs = self.invocation.arguments([*operands, *numbers])
        outputs = tensors_in(self.invocation.target(*args, **kwargs))
        return self._finished(outputs, operands, sizes)

    def fake(self, tensors: list[Tensor], sizes: list[int], *numbers: Any, **kwargs: Any) -> list[Tensor]:
        return [
            tensors[0].new_empty_strided(shape, dense_strides(shape, form.order), dtype=form.dtype)
            for form, shape in zip(self.results, self._shapes(sizes), strict=True)
        ]

    def _shapes(self, sizes: list[int]) -> list[tuple[int, ...]]:
        remaining = iter(sizes)
        return [tuple(itertools.islice(remaining, len(form.order))) for form in self.results]

    def _prepared(self, at: int, tensor: Tensor, is_donated: bool) -> Tensor:
        """Lay an operand out as in eager PyTorch, since a raw kernel may take its strides for granted."""
        order = self.orders[at]
        is_private = at not in self.written or (is_donated and is_dense(tensor))
        if order is None:
            if is_private or 0 in tensor.stride():
                return tensor if is_private else tensor.clone()
            stride = tensor.stride()
        elif is_private and tensor.permute(order).is_contiguous():
            return tensor
        else:
            stride = dense_strides(tensor.shape, order)
        return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)

    def _finished(self, outputs: Sequence[Tensor], operands: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """Return the results, each in memory of its own. Without `sizes`, any shapes will do."""
        taken = {storage_id(tensor) for at, tensor in enumerate(operands) if at not in self.written}
        results = []
        for tensor in (*outputs, *(operands[at] for at in self.returned)):
            shared = storage_id(tensor) in taken or not is_dense(tensor)
            results.append(tensor.detach().clone() if shared else tensor.detach())
            taken.add(storage_id(tensor))
        actual = [(tuple(result.shape), result.dtype) for result in results]
        expected = [
            (shape, form.dtype) for shape, form in zip(self._shapes(sizes), self.results, strict=True)
        ]
        if sizes and actual != expected:
            raise RunError(
                f"{self.name} returned {actual}, but its trial runs predicted {expected}. If its shapes "
                "depend on values, name its module in an `eager` statement. If they depend on the inputs' "
                "sizes, pad those to one size."
            )
        return results


@dataclass(frozen=True)
class Forward(Kernel):
    """A Function's forward. Its last result is the context."""

    handed: tuple[int, ...]  # what backward takes again, by index in operands + results

    def run(
        self, operands: list[Tensor], numbers: Sequence[Any], rest: list[Tensor], sizes: list[int]
    ) -> list[Tensor]:
        returned, context = run_forward(self.invocation, operands, numbers)
        results = self._finished(tensors_in(returned), operands, sizes[:-1])
        values, carrier = [*operands, *results], _carrier(operands[0], sizes[-1])
        # On the storage, which all views of the tensor share.
        storage: Any = carrier.untyped_storage()
        storage.context = StoredContext(context, [values[at] for at in self.handed], values)
        return [*results, carrier]

    def fake(self, tensors: list[Tensor], sizes: list[int], *numbers: Any, **kwargs: Any) -> list[Tensor]:
        return [*super().fake(tensors, sizes), _carrier(tensors[0], sizes[-1])]


@dataclass(frozen=True)
class Backward(Kernel):
    """A Function's backward. It takes the gradients, what `Forward.handed` lists, and the context."""

    given: tuple[int, ...]  # the outputs that have a gradient, by position
    wanted: tuple[int, ...]  # the operands of forward that get one

    @property
    def name(self) -> str:
        return f"{super().name}_backward"

    def run(
        self, operands: list[Tensor], numbers: Sequence[Any], rest: list[Tensor], sizes: list[int]
    ) -> list[Tensor]:
        storage: Any = rest[0].untyped_storage()
        context = storage.context.restore(operands[len(self.given) :])
        given = dict(zip(self.given, operands, strict=False))
        grads = run_backward(self.invocation.target, context, given, rest[0].device)
        if late := grads.keys() - self.wanted:
            raise RunError(
                f"{self.name} returned a gradient for its tensor argument {min(late)}, but None in its trial "
                "run. Make it return zeros there, or name its module in an `eager` statement."
            )
        types = context.input_types
        outputs = [
            grads[at] if at in grads else rest[0].new_zeros(types[at][1], dtype=types[at][2])
            for at in self.wanted
        ]
        return self._finished(outputs, operands, sizes)


def is_repeatable(node: fx.Node) -> bool:
    """Whether a copy of this call, or of the call whose result it picks, would give the same values."""
    kernel = KERNELS.get((node.all_input_nodes[0] if is_getitem(node) else node).target)
    return not (kernel and kernel.draws.from_elsewhere)


def is_context(node: fx.Node) -> bool:
    """Whether this is the tensor that carries a context. A copy of it would carry nothing."""
    kernel = KERNELS.get(node.all_input_nodes[0].target) if is_getitem(node) else None
    return isinstance(kernel, Forward) and node.args[1:] == (len(kernel.results),)


def carries_context(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "context")


def _carrier(like: Tensor, nbytes: int) -> Tensor:
    return like.new_empty_strided((nbytes,), (0,), dtype=torch.uint8)


@contextlib.contextmanager
def _seeded(seed: Tensor) -> Iterator[None]:
    """Draw from the step's key, so that `recompute` repeats the draws and ranks that share a batch agree."""
    with torch.random.fork_rng([seed.device] if seed.is_cuda else []):
        torch.default_generator.manual_seed(value := int(seed))
        if seed.is_cuda:
            torch.cuda.default_generators[seed.device.index].manual_seed(value)
        yield


@functools.cache
def op_of(kernel: Kernel) -> OpOverload:
    """Return the op that runs `kernel`. Equal layers get the same op, and so share their blocks."""
    count = 0 if isinstance(kernel, Backward) else len(kernel.invocation.slots) - len(kernel.orders)
    numbers = "".join(f"Scalar number{at}, " for at in range(count))
    schema = (
        f"kernel{len(KERNELS)}(Tensor[] tensors, SymInt[] sizes, {numbers}*, int[] donated=[]) -> Tensor[]"
    )
    op = define(schema, kernel.__call__, kernel.fake, namespace=NAMESPACE)
    # For messages, and for digests, since ranks may number their kernels differently.
    op.__name__ = kernel.name
    KERNELS[op] = kernel
    return op
