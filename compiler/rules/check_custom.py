"""Try a user's sharding rule on random operands before a step relies on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.edit import with_hints
from shardfx.compiler.ir.graph import TensorType, body, info, operands, result_types, tensor_type
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.rule import Places, Rule
from shardfx.compiler.ops.functions import run_backward, run_forward
from shardfx.compiler.ops.kernels import KERNELS, Backward, Forward
from shardfx.compiler.rules import rule_for
from shardfx.compiler.rules.custom import FUNCTION_RULES, UserRule
from shardfx.compiler.rules.table import RULES

_Run = Callable[[Sequence[Tensor]], Sequence[Any]]
_TOLERANCE = 0.02  # of a result's norm
_LARGEST_SIZE = 32  # of a named dim in the trial. Its halves still suit kernels that need multiples of 16.


def check_user_rules(graph: fx.Graph, device: torch.device) -> None:
    """Raise if an op in `graph` gives other results on halves of a dim than its registered rule promises."""
    if not any(map(_user_rule, body(graph))):
        return
    for node in body(with_hints(graph)):
        if not (user_rule := _user_rule(node)):
            continue
        kinds = [tensor_type(operand) for operand in operands(node)]
        dim_counts = fx.map_arg((node.args, node.kwargs), lambda operand: len(tensor_type(operand).shape))
        case = str(node.target), repr(dim_counts)
        # Random indices could be out of range, which on a GPU would end the process.
        has_indices = any(kind.dtype in (torch.int32, torch.int64) for kind in kinds)
        if case in user_rule.checked or (has_indices and device.type != "cpu"):
            continue
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            factor = _false_factor(*_trial(node), device)
        if factor is not None:
            raise CompileError(
                f"The rule {user_rule.text!r} is false for {info(node).origin}: with the dim "
                f"{'...' if factor.startswith('...') else factor} split in two, the op gives other results. "
                "Write _ for that dim in its register_rule call."
            )
        user_rule.checked.add(case)


def _user_rule(node: fx.Node) -> UserRule | None:
    """Return the rule that the user registered for this call. A backward is checked with its forward."""
    target, kernel = node.target, KERNELS.get(node.target)
    if kernel and kernel.terms and not isinstance(kernel, Backward):
        target = kernel.invocation.target
    rule = FUNCTION_RULES.get(target) if isinstance(target, type) else RULES.get(target)
    return rule if isinstance(rule, UserRule) else None


def _trial(node: fx.Node) -> tuple[_Run, list[TensorType], Rule]:
    """Return a function of tensors, their types, and the rule that it must follow."""
    kernel, rule = KERNELS.get(node.target), rule_for(node)
    kinds = list(map(tensor_type, operands(node)))
    assert rule
    if not isinstance(kernel, Forward):
        return functools.partial(_run, node), kinds, rule
    count, invocation = len(kernel.results) - len(kernel.returned), kernel.invocation
    outputs = [kind for kind in result_types(node)[:count] if kind]

    def forward_and_backward(tensors: Sequence[Tensor]) -> list[Any]:
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        returned, context = run_forward(invocation, copies[: len(kinds)], node.args[2:])
        results = [
            tensor.clone()
            for tensor in (*tensors_in(returned), *(copies[index] for index in kernel.returned))
        ]
        positions = [index for index, kind in enumerate(context.output_types) if kind]
        given = dict(zip(positions, copies[len(kinds) :], strict=True))
        grads = {}
        with contextlib.suppress(NotImplementedError):  # it has no backward
            grads = run_backward(invocation.target, context, given, copies[0].device)
        return [*results, *map(grads.get, range(len(kinds)))]

    both = replace(
        rule, operands=rule.operands + rule.results[:count], results=rule.results[:-1] + rule.operands
    )
    return forward_and_backward, kinds + outputs, both


def _false_factor(run: _Run, kinds: Sequence[TensorType], rule: Rule, device: torch.device) -> str | None:
    sizes = {name: min(size, _LARGEST_SIZE) for name, size in rule.sizes.items()}
    generator = torch.Generator().manual_seed(0)
    samples = [
        _sample(kind, places, sizes, generator).to(device)
        for kind, places in zip(kinds, rule.operands, strict=True)
    ]

    def run_part(name: str, start: int, length: int) -> Sequence[Any]:
        pairs = zip(samples, rule.operands, strict=True)
        return run(
            [x.narrow(places[name].dim, start, length) if name in places else x for x, places in pairs]
        )

    try:
        expected = run(samples)
        if not all(map(_agree, run(samples), expected)):
            return None  # the op is random
        for name, size in sizes.items():
            halves = [run_part(name, 0, size // 2), run_part(name, size // 2, size - size // 2)]
            for places, full, first, second in zip(rule.results, expected, *halves, strict=True):
                if isinstance(full, Tensor):
                    joined = (
                        torch.cat([first, second], places[name].dim) if name in places else first + second
                    )
                    if not _agree(joined, full):
                        return name
    except Exception:
        return None  # the op refuses made-up operands, which says nothing about its rule
    return None


def _sample(kind: TensorType, places: Places, sizes: dict[str, int], generator: torch.Generator) -> Tensor:
    """Values that most ops accept: positive floats, and 0 or 1 as integers."""
    shape = list(kind.shape)
    for name, place in places.items():
        shape[place.dim] = sizes[name]
    values = torch.rand(shape, generator=generator, device="cpu")
    if kind.dtype.is_floating_point or kind.dtype.is_complex:
        # A slope along each named dim gives its halves different means, maxima and norms.
        for name, place in places.items():
            values.movedim(place.dim, -1).mul_(torch.linspace(0.5, 1.5, sizes[name], device="cpu"))
        return (values + 0.1).to(kind.dtype)
    return (values > 0.5).to(kind.dtype)


def _run(node: fx.Node, tensors: Sequence[Tensor]) -> Sequence[Any]:
    copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(copies))
    op: Any = node.target
    # A kernel op checks its results against the sizes that it is given, if any.
    result = op(args[0], [], *args[2:]) if op in KERNELS else op(*args, **kwargs)
    return result if isinstance(result, tuple | list) else (result,)


def _agree(actual: Any, expected: Any) -> bool:
    """Whether two results are close.

    The tolerance is loose, since a kernel may compute in fewer bits than it returns. A wrong rule is off by
    far more.
    """
    if not isinstance(expected, Tensor):
        return True
    if actual.shape != expected.shape:
        return False
    actual, expected = (
        tensor.cpu().to(torch.complex128).nan_to_num(0, 0, 0) for tensor in (actual, expected)
    )
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm() + 1e-5)
