"""What one call of a block does to the bytes that are alive.

A value lives from the call that makes it to its last use, and a buffer while any value in it lives.
Whether a call makes a buffer or gives a view can depend on strides (`reshape`, `contiguous`), so each
distinct call is tried once on meta tensors. A value that is fused away has no memory, and whatever it is
computed from lives on until its readers have run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from shardfx.compiler.cost.op_cost import is_fused_away
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    TensorType,
    body,
    info,
    is_getitem,
    op_name,
    outputs,
    phase,
    placeholders,
    result_types,
    tensor_type,
)
from shardfx.compiler.ir.queries import only_renames

# Inductor writes the results of these, whatever reads them. It sums an embedding's gradient in float32.
_EMBEDDING = "embedding_dense_backward"
_SCATTERS = (_EMBEDDING, "index_put", "index_add", "scatter", "scatter_add")


@dataclass(frozen=True, eq=False)
class Buffer:
    nbytes: int
    is_activation: bool
    call: int = 0  # in a block: the index of the call that makes it
    on_host: bool = False


class Value(NamedTuple):
    type: TensorType
    buffer: Buffer


@dataclass
class Tally:
    """The live bytes and their peak, for all tensors and for activations alone."""

    live: int = 0
    live_activations: int = 0
    peak: int = 0
    peak_activations: int = 0
    # Each buffer that `count` was given, with its sign, and how many of them it had been given at the peak.
    changes: list[tuple[Buffer, int]] = field(default_factory=list)
    changes_at_peak: int = 0

    def count(self, buffer: Buffer, sign: int) -> None:
        if sign:
            self.changes.append((buffer, sign))
        self.live += sign * buffer.nbytes
        self.live_activations += sign * buffer.nbytes * buffer.is_activation
        if self.live > self.peak:
            self.peak, self.changes_at_peak = self.live, len(self.changes)
        self.peak_activations = max(self.peak_activations, self.live_activations)

    def follow(self, change: Tally) -> None:
        """Add a tally that began at 0."""
        self.peak = max(self.peak, self.live + change.peak)
        self.peak_activations = max(self.peak_activations, self.live_activations + change.peak_activations)
        self.live += change.live
        self.live_activations += change.live_activations


@dataclass(frozen=True)
class BlockMemory:
    # What its own buffers add, in stretches, each with the operand that it lets go of at its end.
    stretches: Sequence[tuple[Tally, int | None]]
    # Each result's type, with the operand whose buffer it shares, or a buffer that the call leaves alive.
    results: Sequence[tuple[TensorType, int | Buffer]]


# For each result of a call: its type, and the operand whose buffer it shares.
_Effect = tuple[tuple[TensorType, int | None] | None, ...]


class Profiler:
    def __init__(self, fused: bool) -> None:
        self._fused = fused
        self._effects: dict[object, _Effect] = {}

    def profile(self, block: fx.Graph, kinds: Sequence[TensorType], integers: Sequence[Any]) -> BlockMemory:
        given = [Value(kind, Buffer(0, False)) for kind in kinds]
        numbers = {value.buffer: at for at, value in enumerate(given)}
        arguments = [*([value] for value in given), *integers]
        held: dict[fx.Node, Any] = dict(zip(placeholders(block), arguments, strict=True))
        holders = Counter(numbers.keys())
        unwritten, reads = set[fx.Node](), dict[fx.Node, dict[fx.Node, None]]()
        for node in (*body(block), block.output_node()):
            sources = node.all_input_nodes
            indirect = (read for source in sources if source in unwritten for read in reads[source])
            reads[node] = dict.fromkeys([*sources, *indirect])
            if self._fused and (_is_unwritten(node) or (only_renames(node) and sources[0] in unwritten)):
                unwritten.add(node)
        uses_left = Counter(used for node, read in reads.items() for used in (*read, node))
        stretches, tally = list[tuple[Tally, int | None]](), Tally()
        for index, node in enumerate(body(block)):
            held[node] = self._run(node, index, held, unwritten)
            for _, buffer in filter(None, held[node]):
                tally.count(buffer, not holders[buffer])
                holders[buffer] += 1
            if self._fused and _needs_workspace(node):
                workspace = Buffer(_float32_bytes(tensor_type(node)), False, index)
                tally.count(workspace, +1)
                tally.count(workspace, -1)
            for used in (*reads[node], node):
                uses_left[used] -= 1
                for _, buffer in filter(None, held[used]) if not uses_left[used] and info(used).type else ():
                    holders[buffer] -= 1
                    tally.count(buffer, -(not holders[buffer]))
                    if not holders[buffer] and buffer in numbers:
                        stretches.append((tally, numbers[buffer]))
                        tally = Tally()
        results = [
            (kind, numbers.get(buffer, buffer)) for ((kind, buffer),) in map(held.__getitem__, outputs(block))
        ]
        return BlockMemory([*stretches, (tally, None)], results)

    def _run(
        self, node: fx.Node, index: int, held: dict[fx.Node, Any], unwritten: set[fx.Node]
    ) -> list[Value | None]:
        if is_getitem(node):
            return [held[node.all_input_nodes[0]][node.args[1]]]
        taken = 0 if effect_of(node.target) == "mutates" else info(node).overwrites
        overwritten = None if taken is None else node.args[taken]
        if isinstance(overwritten, fx.Node) and overwritten not in unwritten:
            return list(held[overwritten])
        operands: list[Value] = []

        def describe(operand: fx.Node) -> Any:
            if info(operand).type is None:
                return held[operand]
            operands.append(held[operand][0])
            return operands[-1].type

        arguments = fx.map_arg((node.args, tuple(node.kwargs.items())), describe)
        key, forward = (node.target, repr(arguments)), phase(node) == "forward"
        if key not in self._effects:
            self._effects[key] = _effect(node, arguments)
        if self._fused and op_name(node) == _EMBEDDING and is_fused_away(node):
            return [Value(tensor_type(node), Buffer(_float32_bytes(tensor_type(node)), forward, index))]

        def value(kind: TensorType, shared: int | None) -> Value:
            nbytes = 0 if node in unwritten else kind.nbytes
            return Value(kind, Buffer(nbytes, forward, index) if shared is None else operands[shared].buffer)

        return [result and value(*result) for result in self._effects[key]]


def _is_unwritten(node: fx.Node) -> bool:
    return is_fused_away(node) and op_name(node) not in _SCATTERS


def _needs_workspace(node: fx.Node) -> bool:
    return op_name(node) == _EMBEDDING and tensor_type(node).dtype.itemsize < 4 and not is_fused_away(node)


def _float32_bytes(kind: TensorType) -> int:
    return kind.nbytes * max(1, 4 // kind.dtype.itemsize)


def _effect(node: fx.Node, arguments: Any) -> _Effect:
    tensors: list[torch.Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, TensorType):
            stride = value.stride or torch.empty(value.shape, device="meta").stride()
            tensors.append(torch.empty_strided(value.shape, stride, dtype=value.dtype, device="meta"))
            return tensors[-1]
        return torch.device("meta") if isinstance(value, torch.device) else value

    def described(result: object) -> tuple[TensorType, int | None] | None:
        if not isinstance(result, torch.Tensor):
            return None
        storage = result.untyped_storage()
        shared = (at for at, operand in enumerate(tensors) if operand.untyped_storage() is storage)
        return TensorType.of(result), next(shared, None)

    args, kwargs = fx.node.map_aggregate(arguments, on_meta)
    assert callable(node.target)
    try:
        with torch.device("meta"):
            results = node.target(*args, **dict(kwargs))
    except (RuntimeError, NotImplementedError):
        # The op has no meta kernel, or reads a value. Its schema and its recorded types are all there is.
        shared = 0 if only_renames(node) else None
        return tuple((kind, shared) if kind else None for kind in result_types(node))
    return tuple(map(described, results if isinstance(results, list | tuple) else [results]))
