"""Short ways to name an op's dims, for rules that `Rule.parse` cannot write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import TensorType, argument, argument_names, result_types, shape, tensor_type
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.rule import Factor, Local, Name, Names, Rule

aten: Any = torch.ops.aten


def relate(
    node: fx.Node,
    ins: Mapping[str, Names | Mapping[int, Names]],
    *outs: Names,
    linear: Iterable[str] = (),
    **fields: Any,
) -> Rule:
    """A rule from the names of each argument's dims, and then of each result's.

    Names line up with a tensor's last dims, as in broadcasting. Whatever is left out is not split, and an
    argument that is no tensor in this call is passed over. A list of tensors takes names by position.
    Each entry of `linear` names the arguments of one jointly linear set, like `"self other"`.
    """
    named: list[Names] = []
    numbers: dict[str, list[int]] = {}
    for key, value in (*zip(argument_names(node.target), node.args, strict=False), *node.kwargs.items()):
        given: Any = ins.get(key, ())
        items = enumerate(value) if isinstance(value, list | tuple) else [(0, value)]
        for position, item in items:
            if isinstance(item, fx.Node):
                numbers.setdefault(key, []).append(len(named))
                names = given.get(position, ()) if isinstance(given, Mapping) else given
                named.append(_aligned(names, shape(item)))
    kinds = result_types(node)
    padded = (*outs, *[()] * (len(kinds) - len(outs)))
    results = [_aligned(names, kind.shape) if kind else () for names, kind in zip(padded, kinds, strict=True)]
    sets = [keys for entry in linear if numbers.keys() >= set(keys := entry.split())]
    jointly = tuple(tuple(number for key in keys for number in numbers[key]) for keys in sets)
    return Rule.of(node, named, results, linear=jointly, **fields)


def alike(node: fx.Node, names: Names, **fields: Any) -> Rule:
    """A rule in which all operands and results have the same names."""
    ins = dict.fromkeys(argument_names(node.target), names)
    return relate(node, ins, *[names] * len(result_types(node)), **fields)


def _aligned(names: Names, sizes: Shape) -> Names:
    missing = len(sizes) - len(names)
    return [*[None] * missing, *names] if missing > 0 else names[-missing:]


def dims(count: int, unsplit: Iterable[int] = (), prefix: str = "d") -> list[Name]:
    """Return a name for each of `count` dims, and None for those in `unsplit`, which may be negative."""
    unnamed = {dim % max(count, 1) for dim in unsplit}
    return [None if dim in unnamed else f"{prefix}{dim}" for dim in range(count)]


def product(*parts: tuple[str | None, int]) -> Name:
    """A dim that is the product of (name, size) parts, major first."""
    factors, stride = [], 1
    for name, size in reversed(parts):
        if name is not None:
            factors.append(Factor(name, size, stride))
        stride *= size
    return tuple(factors)


def shape_of(node: fx.Node, name: str = "self") -> Shape:
    return shape(argument(node, name))


def dim_of(node: fx.Node, count: int, name: str = "dim") -> int:
    """Return the node's argument `name` as a non-negative index into `count` dims."""
    dim: int = argument(node, name)
    return dim % max(count, 1)


def result_type(node: fx.Node) -> TensorType:
    """The type of an op's first result."""
    return next(kind for kind in result_types(node) if kind)


def is_lossless(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast commutes with sums, up to rounding."""
    return source == target or (source.is_floating_point and target.is_floating_point)


def resized(name: str) -> Callable[[Local], fx.Node]:
    """The local call of an op whose argument `name` is the shape of its result."""
    return lambda local: local.same(**{name: list(local.result_shape())})


def contiguous(local: Local, *names: str) -> dict[str, fx.Node]:
    """Make the arguments `names` contiguous. A shard may have any strides, and some kernels ignore them."""
    given = {name: node for name in names if (node := local.arg(name)) is not None}
    return {
        name: local.prepare(TensorType(shape(node), tensor_type(node).dtype), aten.contiguous.default, node)
        for name, node in given.items()
    }


def compacting(*names: str) -> Callable[[Local], fx.Node]:
    """The local call of an op that needs the arguments `names` to be contiguous."""
    return lambda local: local.same(**contiguous(local, *names))


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by their names in the schema."""
    return {**dict(zip(argument_names(op), args, strict=False)), **kwargs}


def widened(x: torch.Tensor) -> torch.Tensor:
    """Return `x` in the dtype that kernels accumulate in, which is at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
