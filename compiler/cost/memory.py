"""How many bytes of tensors are alive as one rank runs its program.

A value lives from the call that makes it to its last use, and a buffer while any value in it lives.
Whether a call makes a buffer or gives a view can depend on strides (`reshape`, `contiguous`), so each
distinct call is tried once on meta tensors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import PACK_BELOW_BYTES, Exchange, Parcel
from shardfx.compiler.ir.graph import TensorType, info, is_getitem, outputs, result_types
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ir.queries import only_renames


@dataclass(frozen=True)
class Memory:
    parameter_bytes: int
    gradient_bytes: int
    activation_bytes: int  # the most that is alive at once of what forward made, apart from gathered weights
    peak_bytes: int  # with parameters, gradients, inputs and buffers, but no optimizer state

    @property
    def adamw_bytes(self) -> int:
        """Two moments for each gradient."""
        return 2 * self.gradient_bytes


@dataclass(eq=False)
class _Buffer:
    nbytes: int
    is_activation: bool
    holders: int = 0


@dataclass(frozen=True)
class _Value:
    type: TensorType
    buffer: _Buffer


@dataclass(frozen=True)
class _Flight:
    """An exchange between its start and its wait, which keeps all of these alive."""

    sources: Sequence[_Value]  # its operands and staging buffers
    results: Sequence[_Value]


_Held = _Value | _Flight | Sequence[_Value | None] | None
# For each result of a call: its type, and the operand whose buffer it shares.
_Effect = tuple[tuple[TensorType, int | None] | None, ...]


def memory(program: Program, pairwise: bool) -> Memory:
    """`pairwise` is for collectives made of sends and receives, as on Gloo, which need more buffers."""
    walk = _Walk(pairwise)
    for node in program.graph.nodes:
        if node.op != "output":
            walk.step(node)

    def total(nodes: Iterable[fx.Node], kinds: Iterable[str], wanted: str) -> int:
        chosen = (node for node, kind in zip(nodes, kinds, strict=True) if kind == wanted)
        return sum(value.type.nbytes for node in chosen for value in _values(walk.held[node]))

    placeholders = program.graph.find_nodes(op="placeholder")
    return Memory(
        parameter_bytes=total(placeholders, (port.kind for port in program.inputs), "param"),
        gradient_bytes=total(outputs(program.graph), (port.kind for port in program.outputs), "grad"),
        activation_bytes=walk.peak_activation_bytes,
        peak_bytes=walk.peak_bytes,
    )


class _Walk:
    def __init__(self, pairwise: bool) -> None:
        self._pairwise = pairwise
        self.held: dict[fx.Node, _Held] = {}
        self.peak_bytes = self.peak_activation_bytes = 0
        self._live_bytes = Counter[bool]()  # by whether they are activations
        self._uses_left: dict[fx.Node, int] = {}
        self._effects: dict[object, _Effect] = {}

    def step(self, node: fx.Node) -> None:
        self.held[node] = self._run(node)
        self._count(node, +1)
        ending = info(node.all_input_nodes[0]).exchange if node.target is collectives.wait else None
        passing_bytes = _unpacking_bytes(ending) if ending and self._pairwise else 0
        self.peak_bytes = max(self.peak_bytes, self._live_bytes.total() + passing_bytes)
        self.peak_activation_bytes = max(self.peak_activation_bytes, self._live_bytes[True])
        # The caller keeps what it passed in.
        self._uses_left[node] = len(node.users) + (node.op == "placeholder") + 1
        for used in (*node.all_input_nodes, node):
            self._uses_left[used] -= 1
            if not self._uses_left[used]:
                self._count(used, -1)
                del self.held[used]

    def _count(self, node: fx.Node, change: int) -> None:
        for value in _values(self.held[node]):
            buffer = value.buffer
            self._live_bytes[buffer.is_activation] -= buffer.nbytes * bool(buffer.holders)
            buffer.holders += change
            self._live_bytes[buffer.is_activation] += buffer.nbytes * bool(buffer.holders)

    def _run(self, node: fx.Node) -> _Held:
        facts = info(node)
        if node.op == "placeholder":
            assert isinstance(facts.type, TensorType)
            return _fresh(facts.type, False)
        if is_getitem(node) or node.target is collectives.wait:
            source, index = self.held[node.all_input_nodes[0]], node.args[-1]
            if isinstance(source, _Flight):
                return source.results
            if isinstance(source, Sequence) and isinstance(index, int):
                return source[index]
        if facts.overwrites is not None:
            taken = node.args[facts.overwrites]
            assert isinstance(taken, fx.Node)
            return self.held[taken]
        operands: list[_Value] = []

        def describe(operand: fx.Node) -> object:
            values = _values(self.held[operand])
            operands.extend(values)
            return values[0].type if isinstance(self.held[operand], _Value) else None

        arguments = fx.map_arg((node.args, tuple(node.kwargs.items())), describe)  # type: ignore[arg-type]
        forward = facts.phase == "forward"
        if facts.exchange is not None:
            return _start(facts.exchange, operands, forward, self._pairwise)
        key = node.target, repr(arguments)
        if key not in self._effects:
            self._effects[key] = _effect(node, arguments)
        results = [
            made
            and (_fresh(made[0], forward) if made[1] is None else _Value(made[0], operands[made[1]].buffer))
            for made in self._effects[key]
        ]
        return results if isinstance(facts.type, tuple) or len(results) != 1 else results[0]


def _start(what: Exchange, operands: Sequence[_Value], forward: bool, pairwise: bool) -> _Flight:
    kind, count = what.collective.kind, len(what.group)
    if kind == "send":
        return _Flight(operands, [])
    in_place = kind == "all_reduce" and not (pairwise and what.can_swap)
    results = []
    for index, parcel in enumerate(what.parcels):
        made = TensorType(parcel.shape, parcel.dtype)
        if in_place and parcel.donated:
            results.append(_Value(made, operands[index].buffer))
        else:
            results.append(_fresh(made, forward and what.collective.role == "activation"))
    staging_bytes = sum(_staging_bytes(parcel, count, pairwise) for parcel in what.parcels)
    return _Flight([*operands, _fresh(TensorType((staging_bytes,), torch.uint8), False)], results)


def _staging_bytes(parcel: Parcel, count: int, pairwise: bool) -> int:
    """What the runtime needs while a parcel is in flight, beside its operand and its result."""
    total = 0
    for cut in filter(None, (parcel.send, parcel.receive)):
        whole_bytes = math.prod(cut.view) * parcel.dtype.itemsize
        strided = cut.view[0] > 1
        small = whole_bytes < count * PACK_BELOW_BYTES
        if pairwise and small and parcel.send is None:  # a gather packs its own piece too
            total += whole_bytes
        elif pairwise and (strided or small):
            total += whole_bytes * (count - 1) // count
        elif not pairwise and (strided or cut.view[1] % count):
            total += whole_bytes
    if pairwise and parcel.send and not parcel.receive:  # each peer's term arrives in a buffer of its own
        total += max(0, count - 2) * parcel.nbytes
    return total


def _unpacking_bytes(what: Exchange) -> int:
    """Small results that travel as one message are copied out of it, while it is still alive."""
    small = [parcel.nbytes for parcel in what.parcels if parcel.nbytes < PACK_BELOW_BYTES]
    return sum(small) if len(small) > 1 and what.collective.kind in ("all_reduce", "reduce_scatter") else 0


def _effect(node: fx.Node, arguments: Any) -> _Effect:
    tensors: list[torch.Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, TensorType):
            if value.stride is None:
                tensors.append(torch.empty(value.shape, dtype=value.dtype, device="meta"))
            else:
                tensors.append(
                    torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")
                )
            return tensors[-1]
        return torch.device("meta") if isinstance(value, torch.device) else value

    def described(result: object) -> tuple[TensorType, int | None] | None:
        if not isinstance(result, torch.Tensor):
            return None
        shared = (at for at, it in enumerate(tensors) if it.untyped_storage() is result.untyped_storage())
        return TensorType.of(result), next(shared, None)

    args, kwargs = fx.node.map_aggregate(arguments, on_meta)
    assert callable(node.target)
    try:
        with torch.device("meta"):
            results = node.target(*args, **dict(kwargs))
    except (RuntimeError, NotImplementedError):
        # The op has no meta kernel, or reads a value. Its schema and its recorded types are all there is.
        shares = 0 if only_renames(node) else None
        return tuple((kind, shares) if kind else None for kind in result_types(node))
    return tuple(map(described, results if isinstance(results, list | tuple) else [results]))


def _fresh(kind: TensorType, is_activation: bool) -> _Value:
    return _Value(kind, _Buffer(kind.nbytes, is_activation))


def _values(held: _Held) -> list[_Value]:
    if isinstance(held, _Value):
        return [held]
    if isinstance(held, _Flight):
        return [*held.sources, *held.results]
    return [value for value in held or () if value is not None]
