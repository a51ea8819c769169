"""Read an attention mask's meaning from the ops that make it, without computing it.

A mask is a list of terms that must all hold. The reading depends on no length, so it is right for all.

    where((arange(n)[None] <= arange(n)[:, None]) & real[:, None, None], 0, -inf)   =>   [Limit, Flags(real)]
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, op_name, shape, tensor_type

aten = torch.ops.aten
QUERY, KEY = 2, 3


class View(NamedTuple):
    """A tensor as a mask sees it: for each of its dims the mask's dim, or None if it has size 1."""

    node: fx.Node
    dims: tuple[int | None, ...]


@dataclass(frozen=True)
class Limit:
    """The key is at most `distance` after the query, or before it."""

    ahead: bool
    distance: int


@dataclass(frozen=True)
class Same:
    """A value of the query equals one of the key."""

    query: View
    key: View


@dataclass(frozen=True)
class Flags:
    """A tensor is nonzero, or is zero."""

    view: View
    nonzero: bool


@dataclass(frozen=True)
class Bias:
    """A tensor is added to the scores."""

    view: View


Term = Limit | Same | Flags | Bias
# A sum of multiples: of 1 under the key None, of a dim's index under the dim, and of other things.
Linear = Counter[Hashable]


def terms_of(mask: fx.Node) -> list[Term]:
    """Break an additive mask of four dims into terms, with at most one `Same` and one `Bias`."""
    terms = _additive(_view(mask, (0, 1, QUERY, KEY)))
    positions: tuple[View, ...] = ()
    for term in terms:
        if isinstance(term, Flags) and (same := _same(term)):
            positions = _positions(same)
            # Positions that simply count up make one document.
            counts = [_linear(view, ()) for view in positions]
            single = bool(counts) and all(count and set(count) - {None} <= {QUERY, KEY} for count in counts)
            single = single and all(count[dim] == 1 for count, dim in zip(counts, (QUERY, KEY), strict=True))  # type: ignore[index]
            terms = [other for other in terms if other != term] + ([] if single else [same])
            positions = () if single else positions
            break
    return [part for term in terms for part in _compared(term, positions)]


def _view(node: fx.Node, dims: tuple[int | None, ...]) -> View:
    """The tensor behind any broadcasts and rearrangements of `node`, whose last dims are `dims`."""
    sizes = shape(node)
    dims = tuple(
        None if size == 1 else dim for size, dim in zip(sizes, dims[len(dims) - len(sizes) :], strict=True)
    )
    if node.target is aten.expand.default:
        return _view(node.all_input_nodes[0], dims)
    if node.target is aten.permute.default:
        order = list(argument(node, "dims"))
        return _view(node.all_input_nodes[0], tuple(dims[order.index(at)] for at in range(len(dims))))
    if node.target is aten.reshape.default:
        source = node.all_input_nodes[0]
        if [size for size in shape(source) if size != 1] == [size for size in sizes if size != 1]:
            long = (dim for dim in dims if dim is not None)
            return _view(source, tuple(None if size == 1 else next(long) for size in shape(source)))
    if node.target is aten.index.Tensor and (picked := _picks_all(node, dims)) is not None:
        return _view(node.all_input_nodes[0], picked)
    return View(node, dims)


def _picks_all(node: fx.Node, dims: tuple[int | None, ...]) -> tuple[int | None, ...] | None:
    """The dims of `x`, if `node` is like `x[arange(m)[:, None], arange(n)]` with `x` of shape [m, n]."""
    sizes, indices = shape(node.all_input_nodes[0]), argument(node, "indices")
    if len(indices) != len(sizes) or any(
        index is None or tensor_type(index).dtype != torch.int64 for index in indices
    ):
        return None
    source_dims: list[int | None] = []
    for size, index in zip(sizes, indices, strict=True):
        count = _linear(_view(index, dims), ())
        dim = next((dim for dim in dims if dim is not None and count == Counter({dim: 1})), None)
        if size != 1 and (dim is None or dim in source_dims or shape(node)[dims.index(dim)] != size):
            return None
        source_dims.append(None if size == 1 else dim)
    return tuple(source_dims)


def _operands(view: View) -> list[Any]:
    """The arguments of a pointwise op, with tensors as views."""
    return [_view(arg, view.dims) if isinstance(arg, fx.Node) else arg for arg in view.node.args]


def _takes_tensors(view: View) -> bool:
    return all(isinstance(arg, fx.Node) for arg in view.node.args)


def _constant(value: Any) -> Any:
    """The number that fills a tensor, if one is known to."""
    if not isinstance(value, View):
        return value
    name = op_name(value.node)
    if name in ("full", "scalar_tensor"):
        fill = value.node.args[name == "full"]
        exact = fill in (0, 1) or (fill == -math.inf and tensor_type(value.node).dtype.is_floating_point)
        return fill if exact else None
    return {"ones": 1, "zeros": 0}.get(name)


def _additive(view: View) -> list[Term]:
    name, terms = op_name(view.node), list[Term]([Bias(view)])
    if _constant(view) == 0:
        return []
    if name in ("where", "masked_fill"):
        first, second, third = _operands(view)
        condition, chosen, other = (first, second, third) if name == "where" else (second, third, first)
        for nonzero, shown, hidden in ((True, chosen, other), (False, other, chosen)):
            if _constant(hidden) == -math.inf and (isinstance(shown, View) or shown == 0):
                terms = _flags(condition, nonzero) + (_additive(shown) if isinstance(shown, View) else [])
    elif name in ("tril", "triu") and _constant(_operands(view)[0]) == -math.inf:
        terms = _triangle(view, inside=False) or terms
    elif name in ("add", "_to_copy") and "alpha" not in view.node.kwargs and _takes_tensors(view):
        terms = [term for operand in _operands(view) for term in _additive(operand)]
    dtypes = [tensor_type(term.view.node).dtype for term in terms if isinstance(term, Bias)]
    return terms if dtypes in ([], [tensor_type(view.node).dtype]) else [Bias(view)]


def _flags(view: View, nonzero: bool) -> list[Term]:
    name, constant = op_name(view.node), _constant(view)
    if constant is not None and bool(constant) == nonzero:
        return []
    boolean = tensor_type(view.node).dtype == torch.bool
    name = name.removeprefix("bitwise_").removeprefix("logical_") if boolean else name
    if name == "not" or (name in ("eq", "ne") and _constant(_operands(view)[1]) == 0):
        return _flags(_operands(view)[0], nonzero == (name == "ne"))
    if name == "_to_copy" and (boolean or tensor_type(view.node.all_input_nodes[0]).dtype == torch.bool):
        return _flags(_operands(view)[0], nonzero)
    if name == ("and" if nonzero else "or") and _takes_tensors(view):
        return [term for operand in _operands(view) for term in _flags(operand, nonzero)]
    if name in ("tril", "triu") and (limits := _triangle(view, inside=nonzero)):
        rest = _flags(_operands(view)[0], True)
        if nonzero or not rest:
            return limits + rest
    return [Flags(view, nonzero)]


def _triangle(view: View, inside: bool) -> list[Term]:
    """The limit of what `tril` or `triu` keeps, or of what it clears. Empty if it is over other dims."""
    (row, column), diagonal = view.dims[-2:], argument(view.node, "diagonal")
    if {row, column} != {QUERY, KEY} or type(diagonal) is not int:
        return []
    if (op_name(view.node) == "tril") == inside:  # column - row <= distance
        return [Limit(column == KEY, diagonal - (not inside))]
    return [Limit(row == KEY, -diagonal - (not inside))]


def _same(term: Flags) -> Same | None:
    if op_name(term.view.node) != ("eq" if term.nonzero else "ne") or not _takes_tensors(term.view):
        return None
    query, key = sorted(_operands(term.view), key=lambda view: KEY in view.dims)
    apart = [{QUERY, KEY} & set(view.dims) for view in (query, key)] == [{QUERY}, {KEY}]
    are_integers = tensor_type(query.node).dtype == tensor_type(key.node).dtype in (torch.int32, torch.int64)
    return Same(query, key) if apart and are_integers else None


def _positions(same: Same) -> tuple[View, ...]:
    """`p` of the query and of the key, if documents are `cumsum(diff(p) != 1)`.

    Within one such document, the difference of two positions is that of their indices.
    """
    node, last = same.query.node, len(same.query.dims) - 1

    def source(node: Any, target: Any) -> Any:
        fits = isinstance(node, fx.Node) and node.target is target and not node.kwargs
        along = fits and ("dim" not in str(target._schema) or argument(node, "dim") in (-1, last))
        return node.args[0] if along else None

    if same.key != (node, (*same.query.dims[:-1], KEY)):
        return ()
    restarts = source(node, aten.cumsum.default)
    steps = source(restarts, aten.ne.Scalar)
    if source(steps, aten.sub.Tensor) is None or restarts.args[1] != 1:
        return ()
    joined, again = (source(arg, aten.slice.Tensor) for arg in steps.args)
    parts = source(joined, aten.cat.default)
    if joined is not again or parts is None or len(parts) != 2 or shape(parts[0])[-1:] != (1,):
        return ()
    cuts = [(argument(arg, "start"), argument(arg, "step"), shape(arg)) for arg in steps.args]
    if (
        cuts != [(start, 1, shape(parts[1])) for start in (1, 0)]
        or tensor_type(parts[1]).dtype != torch.int64
    ):
        return ()
    return _view(parts[1], same.query.dims), _view(parts[1], same.key.dims)


def _linear(value: Any, positions: Collection[View]) -> Linear | None:
    """An integer tensor in terms of indices and `positions`, if it is linear in them."""
    if not isinstance(value, View):
        return Counter({None: value}) if type(value) is int else None
    node, name = value.node, op_name(value.node)
    if value in positions:
        return Counter({("position", QUERY if QUERY in value.dims else KEY): 1})
    if tensor_type(node).dtype not in (torch.int32, torch.int64) or "alpha" in node.kwargs:
        return None
    if name == "arange":
        start = 0 if node.target is aten.arange.default else node.args[0]
        step = argument(node, "step") if node.target is aten.arange.start_step else 1
        index: dict[Hashable, int] = {} if value.dims[0] is None else {value.dims[0]: step}
        return Counter({None: start, **index}) if type(start) is type(step) is int else None
    if name in ("add", "sub") and len(node.args) == 2:
        return _sum(
            *(_linear(operand, positions) for operand in _operands(value)), sign=1 if name == "add" else -1
        )
    return None


def _sum(first: Linear | None, second: Linear | None, *, sign: int) -> Linear | None:
    if first is None or second is None:
        return None
    return Counter({key: first[key] + sign * second[key] for key in (*first, *second)})


def _compared(term: Term, positions: Collection[View]) -> Iterator[Term]:
    """A comparison of indices as limits, and any other term as it is."""
    name = op_name(term.view.node) if isinstance(term, Flags) else ""
    if not isinstance(term, Flags) or name not in ("ge", "gt", "le", "lt"):
        yield term
        return
    large, small = _operands(term.view)[:: 1 if (name[0] == "g") == term.nonzero else -1]
    strict = (name[1] == "t") == term.nonzero
    absolute = isinstance(small, View) and op_name(small.node) == "abs"
    small = _linear(_operands(small)[0] if absolute else small, positions)
    for sign in (-1, 1) if absolute else (-1,):
        margin = _sum(_linear(large, positions), small, sign=sign)  # the term is `margin >= strict`
        distance = margin.pop(None, 0) - strict if margin is not None else -1
        slopes = {key: slope for key, slope in (margin or {}).items() if slope}
        pairs = ((QUERY, KEY), (("position", QUERY), ("position", KEY)))
        ahead = [way > 0 for query, key in pairs for way in (1, -1) if slopes == {query: way, key: -way}]
        if ahead:
            yield Limit(ahead[0], distance)
        elif distance < 0 or not all(isinstance(key, int) and slope > 0 for key, slope in slopes.items()):
            yield term
            return
