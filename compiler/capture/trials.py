"""Learn what untraceable code returns, keeps, overwrites and draws, by running it on made-up tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.capture.symbolic import Symbols, hinted
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.checksums import memory_fingerprint
from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ops.functions import (
    Context,
    Invocation,
    UnsuitableCall,
    dense_strides,
    dim_order,
    find_base,
    is_same,
    outputs_of,
    run_backward,
    run_forward,
    saved_leaves,
)
from shardfx.compiler.ops.kernels import Draws, Form
from shardfx.compiler.torch_private import (
    TorchDispatchMode,
    backend_kernel,
    outside_tracing,
    storage_id,
    version,
)

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_LARGEST_ALIGNMENT = 64
# Ranges of floats. They stay small, because some kernels take a float as an index.
_POSITIVE, _NEGATIVE, _FRACTIONS = (0.1, 1.1), (-0.9, 0.0), (0.1, 0.9)
_COMPARED_ELEMENTS = 2**16


class Sample(NamedTuple):
    """A call with plain sizes."""

    invocation: Invocation
    operands: tuple[TensorType, ...]
    numbers: tuple[Any, ...]
    device: torch.device


@dataclass(frozen=True)
class ForwardTrial:
    """What a forward did. Its values are numbered in the order: operands, tensor outputs, `returned`."""

    outputs: tuple[bool, ...] | None  # which elements of the returned tuple are tensors; None for no tuple
    results: tuple[TensorType, ...]
    written: tuple[int, ...]  # operands
    returned: tuple[int, ...]  # the written operands that are not outputs already
    new_values: tuple[int, ...]  # for each written operand, the result that has its new value
    dirty: tuple[int, ...]  # the operands that are marked so
    non_differentiable: tuple[int, ...]  # results
    kept: tuple[int, ...]  # the values that the context refers to
    private_bytes: int  # what else it holds


@dataclass(frozen=True)
class BackwardTrial:
    grads: dict[int, TensorType]  # by operand
    written_grads: set[int]  # by the position of their output
    written_values: set[int]


def form_of(kind: TensorType) -> Form:
    return Form(kind.dtype, order_of(kind) or tuple(range(len(kind.shape))))


def order_of(kind: TensorType) -> tuple[int, ...] | None:
    return dim_order(hinted(kind.shape), hinted(kind.stride))


def resized(kind: TensorType, shape: Sequence[int]) -> TensorType:
    """Return a dense type of another shape, with its dims in the same order in memory."""
    return TensorType(tuple(shape), kind.dtype, dense_strides(shape, form_of(kind).order))


class _Isolated(TorchDispatchMode):
    """Refuses collectives, and clears new memory so that two runs can be compared."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):  # the other ranks may not be compiling
            raise UnsuitableCall(
                "this calls torch.distributed beside a kernel. Move the call out of the autograd.Function."
            )
        result = func(*args, **kwargs or {})
        return result.zero_() if func.__name__.removeprefix("new_").startswith("empty") else result


@contextlib.contextmanager
def _trying(sample: Sample) -> Iterator[None]:
    devices = [sample.device] if sample.device.type == "cuda" else []
    try:
        with outside_tracing(), torch.no_grad(), torch.random.fork_rng(devices), _Isolated():  # type: ignore[no-untyped-call]
            yield
    except UnsuitableCall:
        raise
    except Exception as error:
        raise CompileError(
            f"{sample.invocation.target.__name__} cannot be traced, and failed on sample tensors on "
            f"{sample.device}. It raised {type(error).__name__}: {error}\nTo learn its results' shapes, "
            "shardfx runs it on random floats and on integers that are 0. Compile on the device that it is "
            "written for, or wrap it in a torch.library.custom_op that has a fake implementation."
        ).with_traceback(error.__traceback__) from error


def _sample_tensor(kind: TensorType, device: torch.device, floats: tuple[float, float]) -> Tensor:
    """Return a tensor of random floats, so that a write shows, or of zeros, which are safe indices."""
    assert kind.stride is not None
    span = sum((size - 1) * step for size, step in zip(kind.shape, kind.stride, strict=True))
    count = 0 if 0 in kind.shape else span + 1
    if kind.dtype.is_floating_point or kind.dtype.is_complex:
        values = torch.empty(count, device=device).uniform_(*floats).to(kind.dtype)
    else:
        values = torch.full((count,), kind.dtype == torch.bool, dtype=kind.dtype, device=device)
    return values.as_strided(kind.shape, kind.stride)


@contextlib.contextmanager
def _writes(tensors: dict[int, Tensor]) -> Iterator[list[int]]:
    """Yield a list that afterwards has the keys of the tensors that were written to."""

    def stamp(tensor: Tensor) -> tuple[int, int]:
        return version(tensor), memory_fingerprint(tensor).value()

    before, changed = {key: stamp(tensor) for key, tensor in tensors.items()}, list[int]()
    yield changed
    changed += [key for key, tensor in tensors.items() if stamp(tensor) != before[key]]


def _generator_states(device: torch.device) -> list[list[int]]:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *on_device)]


def _find(tensor: Tensor, among: Sequence[Tensor]) -> int | None:
    return next((index for index, other in enumerate(among) if is_same(tensor, other)), None)


def _first_values(sample: Sample) -> tuple[list[Tensor], bool]:
    """Return the first values of each result, and whether the call drew from torch's generators."""
    invocation = sample.invocation
    with _trying(sample):
        operands = [_sample_tensor(kind, sample.device, _FRACTIONS) for kind in sample.operands]
        states = _generator_states(sample.device)
        if isinstance(invocation.target, type):
            output = run_forward(invocation, operands, sample.numbers)[0]
        else:
            args, kwargs = invocation.arguments([*operands, *sample.numbers])
            output = backend_kernel(invocation.target, sample.device.type)(*args, **kwargs)
        heads = (tensor.detach().flatten()[:_COMPARED_ELEMENTS] for tensor in tensors_in([output, operands]))
        values = [torch.zeros_like(head, device="cpu").copy_(head) for head in heads]
        return values, states != _generator_states(sample.device)


def _agree(one: Tensor, other: Tensor) -> bool:
    """Whether two runs differ at most by the order of their sums."""
    if one.shape == other.shape and one.is_floating_point() and one.itemsize > 1:
        tolerance = max(1e-4, 2 * torch.finfo(one.dtype).eps)
        return torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
    return one.view(torch.uint8).equal(other.view(torch.uint8))


@functools.lru_cache(maxsize=1024)
def try_draws(sample: Sample) -> Draws:
    """Run a Function's forward or a custom op twice, from one state of torch's generators."""
    (first, has_drawn), (second, _) = _first_values(sample), _first_values(sample)
    with _trying(sample):
        return Draws(has_drawn, not all(map(_agree, first, second)))


@functools.lru_cache(maxsize=1024)
def try_op_draws(sample: Sample) -> Draws:
    """Assume the worst of a custom op that refuses the samples."""
    with contextlib.suppress(CompileError):
        return try_draws(sample)
    return Draws(from_elsewhere=True)


def _forward(
    sample: Sample, floats: tuple[float, float], known_writes: Sequence[int] = ()
) -> tuple[ForwardTrial, dict[int, Tensor], Context]:
    operands = [_sample_tensor(kind, sample.device, floats) for kind in sample.operands]
    with _writes(dict(enumerate(operands))) as changed:
        output, context = run_forward(sample.invocation, operands, sample.numbers)
    if not all(part is None or isinstance(part, Tensor) for part in outputs_of(output)):
        raise UnsuitableCall("this kernel returns something other than tensors. Return only tensors or None.")
    results = tensors_in(output)

    dirty = [
        index for index, tensor in enumerate(operands) if _find(tensor, context.dirty_tensors) is not None
    ]
    written = sorted({*changed, *dirty, *known_writes})
    returned = [index for index in written if _find(operands[index], results) is None]
    non_differentiable = set(map(id, context.non_differentiable))
    constant = [index for index, result in enumerate(results) if id(result) in non_differentiable]
    results += [operands[index] for index in returned]
    values = {index: value for index, value in enumerate(operands + results) if index not in written}
    saved = tensors_in(saved_leaves(context)[1])
    bases = [find_base(tensor, values) for tensor in saved]
    private = {
        storage_id(tensor): tensor.untyped_storage().nbytes()
        for tensor, base in zip(saved, bases, strict=True)
        if base is None
    }
    trial = ForwardTrial(
        tuple(part is not None for part in output) if isinstance(output, tuple) else None,
        tuple(map(TensorType.of, results)),
        tuple(written),
        tuple(returned),
        tuple(_find(operands[index], results) or 0 for index in written),
        tuple(dirty),
        tuple(constant),
        tuple(sorted({base for base in bases if base is not None})),
        sum(private.values()),
    )
    return trial, values, context


@functools.lru_cache(maxsize=1024)
def try_forward(sample: Sample) -> ForwardTrial:
    written: tuple[int, ...] = ()
    with contextlib.suppress(CompileError), _trying(sample):  # the kernel may need positive values
        written = _forward(sample, _NEGATIVE)[0].written
    with _trying(sample):
        return _forward(sample, _POSITIVE, written)[0]


def _backward(sample: Sample, given: tuple[int, ...], floats: tuple[float, float]) -> BackwardTrial:
    trial = try_forward(sample)
    with _trying(sample):
        _, values, context = _forward(sample, floats, trial.written)
        grads = {}
        for index in given:
            kind = trial.results[sum(map(bool, context.output_types[:index]))]
            grads[index] = _sample_tensor(resized(kind, kind.shape), sample.device, floats)
        with (
            _writes(grads) as written_grads,
            _writes({index: values[index] for index in trial.kept}) as written_values,
        ):
            results = run_backward(sample.invocation.target, context, grads, sample.device)
    types = {index: TensorType.of(grad) for index, grad in results.items()}
    return BackwardTrial(types, set(written_grads), set(written_values))


@functools.lru_cache(maxsize=1024)
def try_backward(sample: Sample, given: tuple[int, ...]) -> BackwardTrial:
    """Run a Function's backward on sample tensors. `given` lists the outputs that have a gradient."""
    trial = _backward(sample, given, _POSITIVE)
    with contextlib.suppress(CompileError):
        negative = _backward(sample, given, _NEGATIVE)
        trial.written_grads.update(negative.written_grads)
        trial.written_values.update(negative.written_values)
    return trial


def at_hints(call: Sample) -> Sample:
    """Return the call that is being compiled, for one whose sizes may be SymInts."""
    operands = (
        TensorType(hinted(operand.shape), operand.dtype, hinted(operand.stride)) for operand in call.operands
    )
    return call._replace(operands=tuple(operands), numbers=hinted(call.numbers))


def result_shapes(call: Sample, symbols: Symbols | None) -> list[list[int]]:
    """Return the shapes of the results, in terms of those of the call's sizes that vary.

    A second trial, at other sizes, tells which dims of the operands a result's dim follows. If none does, the
    trace serves only its own sizes.
    """
    first = try_forward(at_hints(call))
    shapes = [list(kind.shape) for kind in first.results]
    sizes = [*(kind.shape for kind in call.operands), *([number] for number in call.numbers)]
    varying = [size for run in sizes for size in run if isinstance(size, torch.SymInt)]
    if not (symbols and varying):
        return shapes
    hints = symbols.hints(varying)
    # Each gets a prime that no size has, so that products differ. A kernel may rely on the sizes' alignment.
    primes = (prime for prime in _PRIMES if all(size % prime for size in hints.values()))
    others = {symbol: math.gcd(size, _LARGEST_ALIGNMENT) * next(primes) for symbol, size in hints.items()}

    def other(size: Any) -> Any:
        return int(size.node.expr.xreplace(others)) if isinstance(size, torch.SymInt) else hinted(size)

    runs = [
        run for dims in sizes for count in range(len(dims)) for run in itertools.combinations(dims, count + 1)
    ]
    known = {(math.prod(hinted(run)), math.prod(map(other, run))): run for run in sorted(runs, key=len)[::-1]}
    operands = tuple(resized(kind, [*map(other, kind.shape)]) for kind in call.operands)
    with contextlib.suppress(CompileError, KeyError, ValueError):
        second = try_forward(call._replace(operands=operands, numbers=tuple(map(other, call.numbers))))
        if set(second.written) <= set(first.written):
            return [
                [one if one == two else math.prod(known[one, two]) for one, two in zip(*pair, strict=True)]
                for pair in zip(shapes, (kind.shape for kind in second.results), strict=True)
            ]
    symbols.pin(varying)
    return shapes
