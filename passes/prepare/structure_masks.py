"""Keep the structure of each attention mask on its op, so that no dense mask is made for it.

Needs a simplified graph. What is causal or a window becomes the op's limits, and a test for the same
document its documents. What is left stays a mask, of the smallest shape that holds it.

    attention(q, k, v, where((rows >= columns) & real, 0, -inf))   =>   attention(q, k, v, real, ahead=0)
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.build import full, set_argument
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    body,
    call,
    info,
    remove_dead,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.mask_terms import QUERY, Bias, Flags, Limit, Same, View, terms_of
from shardfx.compiler.ir.queries import Dependencies
from shardfx.compiler.ops.attention import ATTENTION_OPS

aten = torch.ops.aten


def structure_masks(graph: fx.Graph, device: torch.device) -> None:
    learned = Dependencies.of(graph).params
    arguments_of: dict[fx.Node, dict[str, Any]] = {}
    for node in body(graph):
        mask = argument(node, "mask") if node.target in ATTENTION_OPS else None
        if mask is None or mask in learned:
            continue
        if mask not in arguments_of:
            with graph.inserting_before(node):
                arguments_of[mask] = _Builder(mask, node, device).arguments()
        for name, value in arguments_of[mask].items():
            if name in ("behind", "ahead") and argument(node, name) is not None:
                value = min(value, argument(node, name))
            set_argument(node, name, value)
    remove_dead(graph)


class _Builder:
    def __init__(self, mask: fx.Node, user: fx.Node, device: torch.device) -> None:
        self.mask, self.device = mask, device
        self.node_info = info(user if mask.op == "placeholder" else mask)

    def arguments(self) -> dict[str, Any]:
        """The op's arguments that take the mask's place."""
        arguments: dict[str, Any] = {}
        visible = bias = None
        for term in dict.fromkeys(terms_of(self.mask)):
            if isinstance(term, Limit):
                name = "ahead" if term.ahead else "behind"
                arguments[name] = min(term.distance, arguments.get(name, term.distance))
            elif isinstance(term, Same):
                arguments |= {
                    "query_documents": self._tensor(term.query),
                    "key_documents": self._tensor(term.key),
                }
            elif isinstance(term, Bias):
                bias = self._tensor(term.view)
            else:
                flags = self._flags(term)
                visible = (
                    self._call(aten.bitwise_and.Tensor, torch.bool, visible, flags) if visible else flags
                )
        # Kernels take padding as it is. Any other mask they would have to convert in every layer.
        if visible and (bias or shape(visible)[QUERY] != 1):
            dtype = tensor_type(self.mask).dtype
            shown, hidden = bias or self._number(0.0), self._number(-math.inf)
            return arguments | {"mask": self._call(aten.where.self, dtype, visible, shown, hidden)}
        return arguments | {"mask": visible or bias}

    def _flags(self, term: Flags) -> fx.Node:
        tensor = self._tensor(term.view)
        if term.nonzero and tensor_type(tensor).dtype == torch.bool:
            return tensor
        return self._call(aten.ne.Scalar if term.nonzero else aten.eq.Scalar, torch.bool, tensor, 0)

    def _tensor(self, view: View) -> fx.Node:
        """Return the view's tensor, permuted and reshaped to the mask's four dims."""
        node, dims = view
        sizes = [shape(node)[dims.index(dim)] if dim in dims else 1 for dim in range(4)]
        long = [index for index, dim in enumerate(dims) if dim is not None]
        if (order := sorted(long, key=lambda index: dims[index] or 0)) != long:
            order += [index for index in range(len(dims)) if index not in long]
            node = self._rearranged(
                aten.permute.default, node, order, [shape(node)[index] for index in order]
            )
        return (
            node if list(shape(node)) == sizes else self._rearranged(aten.reshape.default, node, sizes, sizes)
        )

    def _rearranged(self, op: Any, node: fx.Node, how: list[int], sizes: list[int]) -> fx.Node:
        kind = TensorType(tuple(sizes), tensor_type(node).dtype)
        return call(node.graph, op, (node, how), self.node_info.beside(kind))

    def _call(self, op: Any, dtype: torch.dtype, *args: Any) -> fx.Node:
        shapes = [shape(arg) for arg in args if isinstance(arg, fx.Node) and shape(arg)]
        sizes = tuple(next((size for size in dim if size != 1), 1) for dim in zip(*shapes, strict=True))
        return call(self.mask.graph, op, args, self.node_info.beside(TensorType(sizes, dtype)))

    def _number(self, value: float) -> fx.Node:
        kind = TensorType((), tensor_type(self.mask).dtype)
        return full(self.mask.graph, value, self.device, self.node_info.beside(kind))
