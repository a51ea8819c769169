"""Replaces the compute of a program by calls of kernels that Inductor has fused.

The program is run once on fake tensors, so that each region is compiled for the strides that it will get,
before any rank has begun to communicate. A region never spans two blocks, so collectives stay where the
passes put them, and repeats come out equal and compile once.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.capture.symbolic import Symbols
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir import bucket_ops, collectives
from shardfx.compiler.ir.accumulators import final_total
from shardfx.compiler.ir.digest import by_node, node_key
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    TensorType,
    body,
    call,
    info,
    is_getitem,
    op_name,
    outputs,
    placeholders,
    result_types,
    set_info,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.inplace import with_strides
from shardfx.compiler.ir.program import HOST_KEY, FusedKernel
from shardfx.compiler.ir.queries import block_place, varies_by_microbatch
from shardfx.compiler.ir.regions import Region
from shardfx.compiler.ir.schedule import PerMicrobatch
from shardfx.compiler.ir.sizes import Formula, varies
from shardfx.compiler.ops.kernels import KERNELS
from shardfx.compiler.torch_private import inductor_compile, inductor_fake_mode, storage_id, symbolic_settings

aten = torch.ops.aten
_HOST = torch.device("cpu")
Decompositions = Mapping[Any, Callable[..., Any]]

# Inductor hands these to the same libraries as eager PyTorch does.
_LIBRARY_CALLS = frozenset({"mm", "addmm", "bmm", "attention", "attention_backward"})


def fuse(graph: fx.Graph, device: torch.device, decompositions: Decompositions) -> fx.Graph:
    """Return the graph with its fusible regions compiled by Inductor.

    `decompositions` expresses the ops that Inductor does not know in terms of those that it does.
    """
    return _Fuser(device, decompositions).run(graph)


class _Fuser:
    def __init__(self, device: torch.device, decompositions: Decompositions) -> None:
        self._device, self._decompositions = device, decompositions
        self._symbols = Symbols()
        self._mode = inductor_fake_mode(self._symbols.environment)
        self._graph = fx.Graph()
        self._made: dict[fx.Node, fx.Node] = {}
        # Values of one type on one device share a fake tensor, so a repeated call has the very same operands.
        self._fakes: dict[fx.Node, Any] = {}
        self._shared = functools.cache(self._empty)
        self._results: dict[Hashable, Any] = {}  # by the op, its fake operands and its other arguments
        self._type = functools.cache(self._read_type)  # by the fake tensor
        self._kernels: dict[Hashable, tuple[FusedKernel, list[int]]] = {}  # with the sizes that it takes

    def run(self, graph: fx.Graph) -> fx.Graph:
        for node in placeholders(graph):
            self._made[node] = set_info(self._graph.placeholder(node.name), info(node))
        for node in placeholders(graph):
            port = info(node).port
            device = _HOST if port == HOST_KEY or (port and port.kind == "given") else self._device
            self._fakes[node] = self._shared(replace(tensor_type(node), stride=None), device)
            # These come contiguous, and reach the device only later.
            if not (info(node).offloaded or (port and port.kind == "result_grad")):
                self._pin_strides(node)
        for place, nodes in itertools.groupby(body(graph), _fusible_place):
            if place is None:
                for node in nodes:
                    self._keep(node)
            else:
                self._compute(list(nodes))
        self._graph.output(tuple(self._made[node] for node in outputs(graph)))
        self._symbols.keep_guards()
        return self._graph

    def _compute(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            if all(operand in self._made for operand in node.all_input_nodes) and self._goes_before(node):
                self._keep(node)
        nodes, rest = _until_needed_back([node for node in nodes if node not in self._made])
        inside: set[fx.Node] = set()
        for node in reversed(nodes):
            if not (_may_go_after(node) and inside.isdisjoint(node.users)):
                inside.add(node)
        if sum(map(_is_fusible, inside)) > 1:
            self._fuse(Region.of(sorted(inside)))
            nodes = [node for node in nodes if node not in inside]
        for node in nodes:
            self._keep(node)
        if rest:
            self._compute(rest)

    def _goes_before(self, node: fx.Node) -> bool:
        """Whether this is one of the cheap calls that make repeats differ: a slice, a slot, a random key."""
        if is_getitem(node) or op_name(node) in ("arange", "empty") or node.target is bucket_ops.slot:
            return True
        if self._device != _HOST and all(self._fakes[value].is_cpu for value in node.all_input_nodes):
            return node.kwargs.get("device", _HOST) == _HOST
        if effect_of(node.target) == "mutates":
            return False
        if effect_of(node.target) == "view":
            fake = self._fake(node)
            first = fake if isinstance(fake, torch.Tensor) else fake[0]
            return storage_id(first) == storage_id(self._fakes[node.all_input_nodes[0]])
        return not any(
            kind and kind.shape for value in (node, *node.all_input_nodes) for kind in result_types(value)
        )

    def _keep(self, node: fx.Node) -> None:
        """Run a call as it is."""
        assert callable(node.target)
        node_info = info(node) if _accumulates(node) else info(node).but(overwrites=None)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._made.__getitem__)
        if node.target in KERNELS:
            kwargs = {}  # nothing is donated, since the results of a fused region may share memory
        self._made[node] = call(self._graph, node.target, args, node_info, kwargs)
        self._fakes[node] = self._fake(node)
        source = node.all_input_nodes[0] if is_getitem(node) else node
        # An op's fake implementation may be wrong about strides, which only matters to a kernel.
        certain = source.target in (collectives.wait, bucket_ops.slot) or _accumulates(node)
        if not (certain or node_info.port or effect_of(source.target) == "view"):
            self._pin_strides(node)

    def _pin_strides(self, node: fx.Node) -> None:
        fake = self._fakes[node]
        if isinstance(fake, torch.Tensor) and fake.numel() > 1 and 0 not in fake.stride():
            node_info = info(node).but(port=None, overwrites=None)
            self._made[node] = call(
                self._graph, with_strides, (self._made[node], self._type(fake).stride), node_info
            )

    def _fuse(self, region: Region) -> None:
        fakes = [self._fakes[node] for node in region.inputs]
        kinds = tuple(map(self._type, fakes))
        key = region.structure, region.integers, kinds
        if key not in self._kernels:
            sizes = self._symbols.behind((region.integers, kinds))
            self._kernels[key] = self._compile(region, kinds, sizes), sizes
        kernel, sizes = self._kernels[key]
        origins = tuple(info(node).origin for node in region.nodes)
        node_info = info(region.nodes[0]).but(
            type=kernel.results, overwrites=None, offloaded="", origin=replace(origins[0], fused=origins)
        )
        fused = call(self._graph, kernel, [*(self._made[node] for node in region.inputs), *sizes], node_info)
        for index, (node, kind) in enumerate(zip(region.outputs, kernel.results, strict=True)):
            node_info = info(node).but(overwrites=None)
            self._made[node] = call(self._graph, operator.getitem, (fused, index), node_info)
            self._fakes[node] = self._shared(kind, self._device)

    def _compile(self, region: Region, kinds: Sequence[TensorType], sizes: Sequence[int]) -> FusedKernel:
        """The kernel takes the tensors, and then the `sizes` that all others in the region are made of."""

        def run(*inputs: Any) -> list[torch.Tensor]:
            values: dict[fx.Node, Any] = dict(zip(region.inputs, inputs, strict=False))
            given = dict(zip(sizes, inputs[len(kinds) :], strict=True))
            for node in region.nodes:
                args, kwargs = fx.map_arg(
                    self._symbols.to_torch((node.args, node.kwargs), given), values.__getitem__
                )
                values[node] = self._decompositions.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]
            return [values[node] for node in region.outputs]

        devices = (self._fakes[node].device for node in region.inputs)
        fakes = [*map(self._empty, kinds, devices), *map(self._symbols.symint, sizes)]
        try:
            consume, results = inductor_compile(run, fakes, self._mode)
        except Exception as error:
            first, last = (info(region.nodes[at]).origin for at in (0, -1))
            raise CompileError(
                f"Inductor could not compile the ops from {first} to {last}: {error}\n"
                'It needs a C++ compiler for the CPU, and Triton for a GPU. backend="eager" needs neither.'
            ) from error
        return FusedKernel(
            consume,
            tuple(map(self._type, results)),
            tuple(node.target for node in region.nodes),
            sum(map(flops, region.nodes)),
        )

    def _fake(self, node: fx.Node) -> Any:
        if node.target is collectives.start:
            return None
        if node.target is collectives.wait:
            kinds = filter(None, result_types(node))
            return [self._shared(replace(kind, stride=None), self._device) for kind in kinds]
        if _accumulates(node) or is_getitem(node):
            source = self._fakes[node.args[0]]  # type: ignore[index]
            return source[node.args[1]] if is_getitem(node) else source
        key = node_key(node, by_node(lambda value: f"%{id(self._fakes[value])}"))
        if key not in self._results:
            self._results[key] = self._run_fake(node)
        return self._results[key]

    def _run_fake(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._fakes.__getitem__)
        args = [arg.values[0] if isinstance(arg, PerMicrobatch) else arg for arg in args]  # type: ignore[assignment]
        args = [None if isinstance(arg, bucket_ops.Earlier) else arg for arg in args]  # type: ignore[assignment]
        args, kwargs = self._symbols.to_torch((args, kwargs))
        settings = symbolic_settings() if varies(info(node).type) else contextlib.nullcontext()
        assert callable(node.target)
        with settings, self._mode, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            return node.target(*args, **kwargs)

    def _read_type(self, fake: torch.Tensor) -> TensorType:
        return TensorType(
            self._symbols.read(tuple(fake.shape)), fake.dtype, self._symbols.read(fake.stride())
        )

    def _empty(self, kind: TensorType, device: torch.device) -> torch.Tensor:
        kind = self._symbols.to_torch(kind)
        with self._mode:
            if kind.stride is None:
                return torch.empty(kind.shape, dtype=kind.dtype, device=device)
            return torch.empty_strided(kind.shape, kind.stride, dtype=kind.dtype, device=device)


def _accumulates(node: fx.Node) -> bool:
    """Whether this adds to a total in place. Inductor would copy the total first."""
    overwrites = node.target is aten.addmm.default and info(node).overwrites is not None
    return overwrites or effect_of(node.target) == "mutates"


def _stays_out(node: fx.Node) -> bool:
    takes_float = any(isinstance(arg, Formula) for arg in (*node.args, *node.kwargs.values()))
    is_total = effect_of(node.target) == "mutates" or node.target is final_total
    return (
        is_total
        or varies_by_microbatch(node)
        or takes_float
        or node.target is bucket_ops.cast_all
        or node.target in KERNELS
    )


def _fusible_place(node: fx.Node) -> Hashable:
    """Return the node's `block_place`, or None if it is ragged, since kernels are compiled for one shape."""
    return None if info(node).ragged else block_place(node)


def _until_needed_back(nodes: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """Cut before the first call that belongs in a region but needs one that cannot be in it."""
    outside: set[fx.Node] = set()
    for index, node in enumerate(nodes):
        follows = not outside.isdisjoint(node.all_input_nodes)
        if follows and not _may_go_after(node):
            return nodes[:index], nodes[index:]
        if follows or _stays_out(node):
            outside.add(node)
    return nodes, []


def _may_go_after(node: fx.Node) -> bool:
    """Whether a call is better left out of its region, if nothing in the region needs it."""
    if node.target is aten.reshape.default:  # any other might be a copy, which the region can fuse
        return _accumulates(node.all_input_nodes[0])
    return (
        _accumulates(node)
        or _stays_out(node)
        or (node.target is aten.permute.default and len(shape(node)) == 2)
    )


def _is_fusible(node: fx.Node) -> bool:
    return not (is_getitem(node) or effect_of(node.target) == "view" or op_name(node) in _LIBRARY_CALLS)
