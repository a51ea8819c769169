"""Compare two traces apart from their Python numbers, and make those numbers inputs of the graph.

mul(x, 0.25)   =>   mul(x, constant "number 0")
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.digest import by_node, node_key
from shardfx.compiler.ir.graph import (
    Info,
    Origin,
    Port,
    TensorType,
    argument,
    argument_names,
    call,
    info,
    remove_dead,
    result_types,
    set_info,
    tensor_type,
)
from shardfx.compiler.ir.trace import Trace

aten = torch.ops.aten

# Names an op's number by its place in the code, so that it is the same in the traces of other shapes.
Site = tuple[Hashable, ...]

_COMPARISONS = (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)
# Ops that take numbers: the arguments that may be one, and the op that takes tensors there.
_FORMS: dict[Any, tuple[tuple[str, ...], Any]] = {
    **{
        op: (("other", "alpha"), family.Tensor)
        for family in (aten.mul, aten.div, aten.add, aten.sub, aten.rsub, *_COMPARISONS)
        for op in (family.Scalar, family.Tensor)
    },
    aten.pow.Tensor_Scalar: (("exponent",), aten.pow.Tensor_Tensor),
    aten.pow.Scalar: (("self",), aten.pow.Tensor_Tensor),
    aten.lerp.Scalar: (("weight",), aten.lerp.Tensor),
    aten.clamp.default: (("min", "max"), aten.clamp.Tensor),
    aten.clamp_min.default: (("min",), aten.clamp_min.Tensor),
    aten.clamp_max.default: (("max",), aten.clamp_max.Tensor),
    aten.masked_fill.Scalar: (("value",), aten.masked_fill.Tensor),
    aten.native_dropout_backward.default: (("scale",), None),
    aten.scalar_tensor.default: (("s",), None),
    aten.fill.Scalar: (("value",), None),
    **dict.fromkeys(
        (aten.full.default, aten.full_like.default, aten.new_full.default), (("fill_value",), None)
    ),
}


def _given(node: fx.Node) -> dict[str, Any]:
    return dict(zip(argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)


def _numbers(node: fx.Node) -> dict[str, int | float]:
    """The node's arguments that could be inputs."""
    if node.target not in _FORMS or tensor_type(node).dtype.is_complex:
        return {}
    given = _given(node)
    numbers = {name: given[name] for name in _FORMS[node.target][0] if type(given.get(name)) in (int, float)}
    # A size that varies is no plain number, and the tensor form of an op takes none.
    rest = (value for name, value in given.items() if name in _FORMS[node.target][0] and name not in numbers)
    plain = all(value is None or isinstance(value, fx.Node) for value in rest)
    return numbers if plain and not {"other", "alpha"} <= numbers.keys() else {}


def _working_dtype(node: fx.Node, numbers: Mapping[str, int | float]) -> torch.dtype:
    """That in which torch's kernel would take the numbers."""
    if node.target.overloadpacket in _COMPARISONS:  # type: ignore[union-attr]
        dtype = tensor_type(argument(node, "self")).dtype
        if dtype.is_floating_point:
            return dtype
        return torch.get_default_dtype() if float in map(type, numbers.values()) else torch.int64
    dtype = tensor_type(node).dtype
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _sites(graph: fx.Graph) -> Iterator[tuple[fx.Node, dict[str, tuple[Site, int | float]]]]:
    seen: Counter[Site] = Counter()
    for node in graph.nodes:
        sites: dict[str, tuple[Site, int | float]] = {}
        if numbers := _numbers(node):
            origin = info(node).origin
            place = (origin.phase, origin.module, origin.file, origin.line, str(node.target))
            seen[place] += 1
            sites = {name: ((*place, seen[place], name), value) for name, value in numbers.items()}
        yield node, sites


@dataclass(frozen=True)
class GraphHash:
    """What a trace computes. Those with equal `ops` have their numbers in the same order."""

    ops: tuple[int, ...]  # a hash for each node
    numbers: tuple[int | float, ...]
    sites: tuple[Site, ...]

    @staticmethod
    def of(trace: Trace) -> GraphHash:
        index = {node: f"%{at}" for at, node in enumerate(trace.graph.nodes)}
        rename = by_node(index.__getitem__)
        ops, site_numbers = [], list[tuple[Site, int | float]]()
        for node, sites in _sites(trace.graph):
            arguments: Any = (node.args, node.kwargs)
            if node.op == "output":
                about: Any = trace.outputs, trace.constraints
            else:
                about = info(node).port, [kind and (kind.shape, kind.dtype) for kind in result_types(node)]
            if sites:
                site_numbers += sites.values()
                arguments = _given(node) | dict.fromkeys(sites, _working_dtype(node, _numbers(node)))
            ops.append(hash((node_key(node, rename, arguments), repr(about))))
        return GraphHash(
            tuple(ops), tuple(value for _, value in site_numbers), tuple(site for site, _ in site_numbers)
        )


def same_number(one: int | float, other: int | float) -> bool:
    return (one == other and math.copysign(1, one) == math.copysign(1, other)) or (
        one != one and other != other
    )


def first_difference(expected: GraphHash, trace: Trace) -> Origin | None:
    """Return the origin of the first op in which `trace` differs from `expected`, or None."""
    actual, numbers = GraphHash.of(trace), iter(expected.numbers)
    nodes = list(_sites(trace.graph))
    if actual.ops != expected.ops:
        # One new input moves all that follows it, so look for the first op that is of another kind.
        return _odd_origin(nodes, expected, actual)
    for node, sites in nodes:
        if not all(same_number(value, next(numbers)) for _, value in sites.values()):
            return info(node).origin
    return None


def _odd_origin(nodes: list[tuple[fx.Node, Any]], expected: GraphHash, found: GraphHash) -> Origin:
    known = set(expected.ops)
    calls = [(node, op) for (node, _), op in zip(nodes, found.ops, strict=True) if node.op == "call_function"]
    odd = next((node for node, op in calls if op not in known), calls[-1][0] if calls else None)
    return info(odd).origin if odd else Origin()


def _moving(graph: fx.Graph, moving: Collection[Site]) -> Iterator[tuple[fx.Node, dict[str, int]]]:
    """The nodes with a number at one of these sites, each with the indices of its numbers by argument."""
    count = 0
    for node, sites in list(_sites(graph)) if moving else ():
        if any(site in moving for site, _ in sites.values()):
            yield node, {name: index for index, name in enumerate(sites, count)}
        count += len(sites)


def lifted_ports(graph: fx.Graph, moving: Collection[Site]) -> dict[int, tuple[str, torch.dtype]]:
    """The name and dtype of each constant port that `lift_numbers` adds, by the index of its number."""
    return {
        index: (f"number {index}", _working_dtype(node, _numbers(node)))
        for node, indices in _moving(graph, moving)
        for index in indices.values()
    }


def lift_numbers(graph: fx.Graph, moving: Collection[Site]) -> None:
    """Make the Python numbers at these sites inputs of the graph."""
    for node, indices in _moving(graph, moving):
        dtype, inputs = _working_dtype(node, _numbers(node)), {}
        for name, index in indices.items():
            node_info = Info(TensorType((), dtype), Origin(), Port("constant", f"number {index}"))
            with graph.inserting_before(next(iter(graph.nodes))):
                inputs[name] = set_info(graph.placeholder(f"number_{index}"), node_info)
        with graph.inserting_before(node):
            node.replace_all_uses_with(_with_tensors(node, inputs, dtype))
    if moving:
        remove_dead(graph)


def _with_tensors(node: fx.Node, numbers: Mapping[str, fx.Node], dtype: torch.dtype) -> fx.Node:
    """The node's value from ops that take `numbers` as 0-d tensors of `dtype`."""
    result, given = tensor_type(node), _given(node) | dict(numbers)

    def add(op: Any, args: Any, like: TensorType, dtype: torch.dtype, **kwargs: Any) -> fx.Node:
        return call(node.graph, op, args, info(node).but(type=replace(like, dtype=dtype)), kwargs)

    def cast(value: Any, to: torch.dtype) -> Any:
        if not isinstance(value, fx.Node) or tensor_type(value).dtype == to:
            return value
        kind = replace(tensor_type(value), dtype=to)
        return call(node.graph, aten._to_copy.default, (value,), info(node).but(type=kind), {"dtype": to})

    op = _FORMS[node.target][1]
    if node.target is aten.native_dropout_backward.default:
        kept = add(aten.mul.Tensor, (cast(given["grad_output"], dtype), given["mask"]), result, dtype)
        return cast(add(aten.mul.Tensor, (kept, given["scale"]), result, dtype), result.dtype)  # type: ignore[no-any-return]
    if op is None:
        (number,) = numbers.values()
        value = cast(number, result.dtype)
        return add(aten.expand.default, (value, list(result.shape)), result, result.dtype)
    given = {name: value if name == "mask" else cast(value, dtype) for name, value in given.items()}
    if "alpha" in numbers:
        scaled = "self" if op is aten.rsub.Tensor else "other"
        given[scaled] = add(
            aten.mul.Tensor, (given[scaled], given.pop("alpha")), tensor_type(given[scaled]), dtype
        )
    compares = node.target.overloadpacket in _COMPARISONS  # type: ignore[union-attr]
    return cast(add(op, list(given.values()), result, torch.bool if compares else dtype), result.dtype)  # type: ignore[no-any-return]
