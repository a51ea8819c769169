"""Checks of one op's rule and expansion against the op itself, on real tensors and without the passes."""

import contextlib
import itertools
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from shardfx.compiler.ir.graph import (
    Info,
    Origin,
    TensorType,
    argument,
    argument_names,
    call,
    operands,
    result_types,
    set_info,
)
from shardfx.compiler.ir.layout import Split
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.rule import Assignment, FactorSplit

_JOIN = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "logsumexp": torch.logaddexp}


def _tensors(result):
    results = result if isinstance(result, tuple | list) else (result,)
    return [x if isinstance(x, torch.Tensor) else None for x in results]


def _note(node, value):
    kinds = tuple(None if x is None else TensorType.of(x) for x in _tensors(value))
    node.meta["value"] = value
    return set_info(node, Info(kinds if isinstance(value, tuple | list) else kinds[0], Origin()))


def value_of(tree):
    return fx.node.map_arg(tree, lambda node: node.meta["value"])


class Recorder(TorchDispatchMode):
    """Collects each functional call as a node that holds its value, with operands that hold theirs."""

    def __init__(self):
        super().__init__()
        self.graph, self.calls, self._makers = fx.Graph(), [], WeakIdKeyDictionary()

    def _node(self, tensor):
        maker = self._makers.get(tensor)
        if maker is not None and torch.equal(maker.meta["value"], tensor):
            return maker
        return _note(self.graph.placeholder("x"), tensor.clone())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op._schema.is_mutable and any(x is not None for x in _tensors(result)):
            args, kwargs = tree_map_only(torch.Tensor, self._node, (args, kwargs or {}))
            node = call(self.graph, op, args, None, kwargs)
            self.calls.append(_note(node, tree_map_only(torch.Tensor, torch.clone, result)))
            if isinstance(result, torch.Tensor):
                self._makers[result] = node
        return result


def _digits(size, splits, mesh, at):
    held = torch.arange(size)
    for split in splits:
        start, stop = split.span(mesh, at)
        digit = held // split.stride % split.size
        held = held[(start <= digit) & (digit < stop)]
    return held


def _indices(layout, sizes, mesh, at):
    return [_digits(size, layout.of_dim(dim), mesh, at) for dim, size in enumerate(sizes)]


def _shard(tensor, layout, mesh, at):
    """With reversed strides, since a rule may rely on none."""
    for dim, index in enumerate(_indices(layout, tensor.shape, mesh, at)):
        tensor = tensor.index_select(dim, index)
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


@dataclass
class _Rank:
    """A `Local` that computes each call at once."""

    node: fx.Node
    assignment: Assignment
    mesh: Mesh
    at: dict
    shards: list

    def __post_init__(self):
        self.graph = fx.Graph()
        held = iter(self.shards)
        self.args, self.kwargs = fx.map_arg(
            (self.node.args, self.node.kwargs), lambda _: self._held(next(held))
        )

    def _held(self, value):
        return _note(self.graph.placeholder("x"), value)

    def _given(self):
        return dict(zip(argument_names(self.node.target), self.args, strict=False)) | dict(self.kwargs)

    def arg(self, name):
        return self._given().get(name, argument(self.node, name))

    def operand_shape(self, index):
        return tuple(self.shards[index].shape)

    def result_shape(self, index=0):
        sizes = result_types(self.node)[index].shape
        return self.assignment.result_layout(index).local_shape(sizes, self.mesh, self.at)

    def is_split(self, factor):
        return any(factor_split.factor == factor for factor_split in self.assignment.factor_splits)

    def positions(self, factor):
        splits = [
            factor_split.split
            for factor_split in self.assignment.factor_splits
            if factor_split.factor == factor
        ]
        return self._held(_digits(self.assignment.rule.sizes[factor], splits, self.mesh, self.at))

    def same(self, /, **changed):
        return self.call(self.node.target, **self._given() | changed)

    def call(self, target, /, *args, **kwargs):
        return self._held(target(*value_of(args), **value_of(kwargs)))

    def prepare(self, kind, target, *args):
        made = self.call(target, *args)
        assert (value_of(made).shape, value_of(made).dtype) == (kind.shape, kind.dtype)
        return made

    def run(self):
        local = self.assignment.rule.local
        return _tensors(value_of(local(self) if local else self.same()))


def _assert_close(found, expected, what):
    torch.testing.assert_close(found, expected, equal_nan=True, msg=lambda text: f"{what}: {text}")


def describe(node):
    def brief(operand):
        return f"{value_of(operand).dtype}{list(value_of(operand).shape)}"

    return f"{node.target}{fx.node.map_arg((node.args, node.kwargs), brief)}"


def _check_split(node, rule, mesh, factor_splits):
    assignment, what = Assignment(rule, factor_splits), f"{describe(node)} under {factor_splits}"
    expected, parts = _tensors(value_of(node)), {}
    for at in map(mesh.coordinates, range(mesh.world_size)):
        shards = [
            _shard(value_of(operand), assignment.operand_layout(index), mesh, at)
            for index, operand in enumerate(operands(node))
        ]
        for index, found in enumerate(_Rank(node, assignment, mesh, at, shards).run()):
            if expected[index] is not None:
                key = (index, *(at[axis] for axis in assignment.result_layout(index).split_axes))
                joined = _JOIN[rule.reduction](parts[key][0], found) if key in parts else found
                parts[key] = joined, at
    for (index, *_), (found, at) in parts.items():
        _assert_close(found, _shard(expected[index], assignment.result_layout(index), mesh, at), what)


def _splits(size, axis):
    """An uneven split of all of a factor, and where it has one, a split of an inner digit."""
    yield Split((axis,), (size - max(1, size // 3), max(1, size // 3)), 1)
    if size % 2 == 0 and size > 2:
        yield Split((axis,), (1, 1), 1)


def _check_linear(node, rule, members):
    """A sum pending in `members` must come out as a sum pending in the results."""
    given = value_of(operands(node))
    if not all(given[index].is_floating_point() and given[index].isfinite().all() for index in members):
        return
    expected = _tensors(value_of(node))
    if not all(x.isfinite().all() for x in expected):
        return
    noise = {index: torch.rand_like(given[index]) for index in members}
    halves = (
        [x - noise[index] if index in members else x for index, x in enumerate(given)],
        [noise.get(index, x) for index, x in enumerate(given)],
    )
    first, second = (_Rank(node, Assignment(rule), Mesh((), ()), {}, half).run() for half in halves)
    for one, other, whole in zip(first, second, expected, strict=True):
        # The noise is of size 1, so rounding errors are absolute.
        error = 64 * max(torch.finfo(x.dtype).eps for x in (whole, *noise.values()))
        scale = 1 + max((x.abs().max() for x in (one, other) if x.numel()), default=0)
        assert ((one + other - whole).abs() <= error * scale).all(), f"{describe(node)} is not linear"


def check_rule(node, rule):
    """Run the op unsplit, with each factor split and with each pair split, and compare with the whole."""
    _check_split(node, rule, Mesh((), ()), ())
    for name, size in rule.sizes.items():
        for split in _splits(size, "a"):
            _check_split(node, rule, Mesh(("a",), (2,)), (FactorSplit(name, split),))
    for pair in itertools.combinations(rule.sizes, 2):
        factor_splits = tuple(
            FactorSplit(name, next(_splits(rule.sizes[name], axis)))
            for name, axis in zip(pair, "ab", strict=True)
        )
        _check_split(node, rule, Mesh(("a", "b"), (2, 2)), factor_splits)
    for members in rule.linear:
        _check_linear(node, rule, members)


def check_expansion(node, function, values=True):
    """Compare an expansion with its op. Gives the calls that it makes, or None if it declines."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, value_of((node.args, node.kwargs)))
    with Recorder() as recorder:
        found = function(*args, **kwargs)
    if found is NotImplemented:
        return None
    for result, expected in zip(_tensors(found), _tensors(value_of(node)), strict=True):
        if expected is None:
            continue
        if not values or "empty" in node.target.__name__:
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype), describe(node)
        else:
            _assert_close(result, expected, f"the expansion of {describe(node)}")
    return recorder.calls


def in_bfloat16(node):
    """The same call on narrower operands, or None if its kernel has no such form."""

    def narrow(operand):
        if isinstance(operand, torch.Tensor) and operand.is_floating_point():
            return operand.bfloat16()
        return torch.bfloat16 if operand is torch.float64 else operand

    args, kwargs = fx.node.map_aggregate(value_of((node.args, node.kwargs)), narrow)
    with Recorder() as recorder, contextlib.suppress(RuntimeError):
        node.target(*args, **kwargs)
    return recorder.calls[-1] if recorder.calls else None
