"""Values that are the same on every call, which a model may therefore branch on.

`torch.arange(n).max().item()` is as fixed as `n`, and `torch.rand(()) < 0.0` is always false.
"""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.capture.errors import ValueDependentShape
from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.capture.symbolic import Symbols, hinted
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import is_getitem, op_name, tensor_type
from shardfx.compiler.torch_private import (
    SHORTCUT_PROBES,
    DataDependentOutputException,
    real_tensors,
    storage_id,
)

aten = torch.ops.aten

BRANCH = (
    "this reads the value of a tensor in Python (if, item, tolist), which a trace cannot follow. "
    "Compute both sides and choose with torch.where, pass the value as a plain argument, "
    "or return the tensor in the loss's aux."
)
_SHAPE = (
    "the shape that {op} gives depends on the values in a tensor. "
    "Keep shapes fixed: multiply by a mask, or use torch.where, masked_fill or ignore_index."
)


def reads_operands(node: fx.Node) -> bool:
    """False for ops like `ones_like`, which take only a shape or a dtype from theirs."""
    name = op_name(node)
    return not (name.startswith("new_") or name.endswith("_like"))


def _bounds(node: Any) -> tuple[float, float]:
    """An interval around the values of `node`. It knows the ops that make a uniform draw."""
    if not isinstance(node, fx.Node):
        return node, node
    if node.target is aten.bitwise_and.Scalar and (mask := _bounds(node.args[1])[0]) >= 0:
        return 0, mask
    if node.target is aten._to_copy.default and tensor_type(node).dtype.is_floating_point:
        return _bounds(node.args[0])
    if node.target is aten.mul.Tensor and isinstance(factor := node.args[1], float) and factor > 0:
        low, high = _bounds(node.args[0])
        return low * factor, high * factor
    if node.target in _COMPARISONS:
        ends = _bounds(node.args[0])
        answers = {_COMPARISONS[node.target](float(end), node.args[1]) for end in ends}
        if all(map(math.isfinite, ends)):
            return min(answers), max(answers)
    return -math.inf, math.inf


_COMPARISONS: dict[Any, Callable[[float, Any], bool]] = {
    aten.lt.Scalar: float.__lt__,
    aten.le.Scalar: float.__le__,
    aten.gt.Scalar: float.__gt__,
    aten.ge.Scalar: float.__ge__,
}


class ConstantValues:
    """Tracks which tensors depend on no input, and computes one when it is asked for."""

    def __init__(self, symbols: Symbols | None) -> None:
        self._fixed: set[int] = set()  # storages
        self._changed: set[int] = set()
        self._waiting: list[fx.Node] = []
        self._values: dict[fx.Node, Any] = {}
        self._read: dict[fx.Node, set[int]] = {}  # the storages of each call's operands
        self._symbols = symbols
        self._constants: dict[fx.Node, Tensor] = {}
        # The constants behind the values that Python has read, by id. None until it reads any.
        self.sources: dict[int, Tensor] | None = None

    def add_constant(self, node: fx.Node, fake: Tensor, real: Tensor) -> None:
        if not real.is_meta:
            self._fixed.add(storage_id(fake))
            self._waiting.append(node)
            self._values[node] = self._constants[node] = real

    def add(
        self, node: fx.Node, operands: Sequence[Tensor], results: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        self._changed.update(map(storage_id, written))
        if self._are_fixed(operands) or not reads_operands(node):
            self._fixed.update(map(storage_id, results))
            self._waiting.append(node)
            self._read[node] = set(map(storage_id, operands))
        else:
            self._fixed.difference_update(map(storage_id, written))

    def _are_fixed(self, tensors: Sequence[Tensor]) -> bool:
        return all(storage_id(tensor) in self._fixed for tensor in tensors)

    def _value(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        if is_getitem(node) and node.all_input_nodes[0] in self._values:
            return self._values[node.all_input_nodes[0]][node.args[1]]
        # The operand of an op like `ones_like`.
        return torch.empty(hinted(tensor_type(node).shape), dtype=tensor_type(node).dtype, device="cpu")

    def _catch_up(self) -> None:
        """Run everything in order, because a write changes tensors that do not descend from it."""
        for node in self._waiting:
            if callable(node.target):
                args, kwargs = fx.map_arg(hinted((node.args, node.kwargs)), self._value)
                device = {"device": "cpu"} if "device" in kwargs else {}
                self._values[node] = node.target(*args, **{**kwargs, **device})
            else:
                self._values[node] = plain(self._values[node]).to("cpu", copy=True)
        self._waiting.clear()

    def record_read(self, tensors: Iterable[Tensor]) -> None:
        self.sources = (self.sources or {}) | {id(tensor): tensor for tensor in tensors}

    def _behind(
        self, operands: Sequence[Tensor], node_of: Callable[[Tensor], fx.Node]
    ) -> tuple[list[fx.Node], bool]:
        """Return the nodes that compute `operands`, and whether no in-place op wrote to what they read."""
        nodes = sorted(
            ancestors(map(node_of, operands), lambda node: node in self._values or is_getitem(node))
        )
        read = set(map(storage_id, operands)).union(*(self._read.get(node, ()) for node in nodes))
        return nodes, read.isdisjoint(self._changed)

    def value_of(self, tensor: Tensor, node: fx.Node) -> Tensor | None:
        """The real values of a fake tensor that depends on no input and no size that varies."""
        if self._symbols or not self._are_fixed([tensor]):
            return None
        with real_tensors():
            self._catch_up()
            value: Tensor = self._value(node).to(tensor.device, copy=True)
        return value

    def _guard(
        self,
        symbols: Symbols,
        op: Any,
        operands: Sequence[Tensor],
        node_of: Callable[[Tensor], fx.Node],
        given: Any,
    ) -> None:
        """Add guards, so that a value which Python reads is the same in every call that uses the trace."""
        nodes, unwritten = self._behind(operands, node_of)
        is_choice = op is aten._local_scalar_dense.default and operands[0].dtype == torch.bool
        if unwritten and is_choice and all(map(reads_operands, nodes)):
            # As in `if positions.max() > window`, which has one answer for many sizes.
            symbols.guard_outcome(
                nodes, {node: self._values[node] for node in nodes if node.op == "placeholder"}
            )
            return
        # A write changes tensors that do not descend from it.
        for node in nodes if unwritten else self._read:
            symbols.pin((node.args, node.kwargs, () if reads_operands(node) else tensor_type(node).shape))
        symbols.pin(given)

    def evaluate(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        operands: Sequence[Tensor],
        node_of: Callable[[Tensor], fx.Node],
        reason: Exception,
    ) -> Any:
        """Return the real result of an op that raised `reason` on fake tensors, or refuse the op."""
        if self._are_fixed(operands):
            self._catch_up()
            nodes, unwritten = self._behind(operands, node_of)
            self.record_read(
                tensor for node, tensor in self._constants.items() if not unwritten or node in nodes
            )
            if self._symbols:
                self._guard(self._symbols, op, operands, node_of, (args, kwargs))
            args, kwargs = fx.node.map_aggregate(
                hinted((args, kwargs)), lambda x: self._value(node_of(x)) if isinstance(x, Tensor) else x
            )
            return op(*args, **kwargs)
        if not isinstance(reason, DataDependentOutputException):
            raise ValueDependentShape(_SHAPE.format(op=op.__name__.partition(".")[0])) from None
        if op is aten._local_scalar_dense.default and operands[0].dtype == torch.bool:
            low, high = _bounds(node_of(operands[0]))
            if low == high and storage_id(operands[0]) not in self._changed:
                return bool(low)
            if any(frame.f_code in SHORTCUT_PROBES for frame, _ in traceback.walk_stack(sys._getframe())):
                return False
        raise CompileError(BRANCH) from None
