"""Write a head and its loss out as ordinary ops on tiles of rows, so that the full logits never exist.

Needs a localized graph. Each tile is a block of its own, so equal tiles compile once. If the loss's gradient
is known before the head runs, as when the loss is in the trace, a tile gives its gradients at once. Otherwise
backward computes each tile again, which is a fourth matmul.

    head(x, w); ...; head_backward(x, w, g)   =>   for each tile:  y = mm(x, w); ...; mm(dy, w.T); dw += ...
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.accumulators import accumulate, mm_into
from shardfx.compiler.ir.build import call_beside, cast, replace_results
from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.edit import ancestors, hoist
from shardfx.compiler.ir.graph import TensorType, argument, call, info, section, shape, tensor_type
from shardfx.compiler.ir.layout import Shape, axes_of
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.rule import splits_of
from shardfx.compiler.ir.sizes import decide, hint
from shardfx.compiler.ops.head import HEAD, HEAD_BACKWARD

aten = torch.ops.aten

# A tile's logits, and its fewest rows. Every tile reads the weight and its gradient, so it must not be thin.
HOST_TILE, DEVICE_TILE = (2**22, 256), (2**27, 1024)
# How many tiles are summed into a 16-bit weight gradient before that is added to the float32 total.
_NARROW_TERMS = 8
# The number of tiles is fixed, so a program serves at most this multiple of the rows it was compiled for.
_MOST_GROWTH = 4


def tile_logits(graph: fx.Graph, mesh: Mesh, rank: int, device: torch.device, same_ops: bool) -> None:
    backwards = {
        _pairing_key(node): node for node in graph.find_nodes(op="call_function", target=HEAD_BACKWARD)
    }
    # Backwards, so that a head that is recomputed is merged with its backward, and not the first one.
    for head in reversed(graph.find_nodes(op="call_function", target=HEAD)):
        backward = backwards.pop(_pairing_key(head), None)
        # A rank with no classes of its own would not join the tiles' collectives.
        if not (backward and (same_ops or not _class_axes(head)) and _bring_gradient_before(head, backward)):
            backward = None
        _Tiles(head, mesh, rank, device).write(head, backward)
    for backward in graph.find_nodes(op="call_function", target=HEAD_BACKWARD):
        _Tiles(backward, mesh, rank, device).write(None, backward)


def _pairing_key(node: fx.Node) -> Hashable:
    """Return a key that is equal for a head and its backward, if no other microbatch runs between them."""
    node_info, when = info(node), section(node)
    splits = frozenset(node_info.assignment.factor_splits if node_info.assignment else ())
    return node_info.origin.position, node_info.half, splits, when.task, when.microbatches


def _class_axes(node: fx.Node) -> Axes:
    assignment = info(node).assignment
    return axes_of(splits_of(assignment.factor_splits, "class")) if assignment else ()


def _bring_gradient_before(head: fx.Node, backward: fx.Node) -> bool:
    """Compute the rows' gradients before the head, if they need neither it nor a loss outside the graph."""
    grad = argument(backward, "grad")
    for node in ancestors([grad], lambda node: node.op == "placeholder" or not node < head):
        port = info(node).port
        if node is head or node.target is collectives.start or (port and port.kind == "result_grad"):
            return False
    hoist([grad], head)
    return True


class _Tiles:
    def __init__(self, node: fx.Node, mesh: Mesh, rank: int, device: torch.device) -> None:
        self._node, self._device, self._rank, self._mesh = node, device, rank, mesh
        self._x, self._weight, self._bias = (argument(node, name) for name in ("x", "weight", "bias"))
        self._scale, self._cap = argument(node, "scale"), argument(node, "cap")
        self._narrow = tensor_type(self._x).dtype
        self._wide = torch.promote_types(self._narrow, torch.float32)
        self._axes = mesh.ordered(_class_axes(node))
        self._tile = 0  # whose nodes are being written, counted from 1
        # From the sizes that all ranks with these rows know, since they communicate once for each tile.
        assignment, rows = info(node).assignment, shape(self._x)[0]
        assert assignment
        classes = -(-hint(assignment.rule.sizes.get("class", 1)) // mesh.size(*self._axes))
        elements, fewest_rows = HOST_TILE if device.type == "cpu" else DEVICE_TILE
        count = min(-(-hint(rows) // max(elements // classes, fewest_rows)), math.isqrt(hint(rows))) or 1
        decide(operator.le, rows, _MOST_GROWTH * hint(rows))
        count = count if rows >= count else 1
        self._lengths = [rows // count] * (count - 1) + [rows - rows // count * (count - 1)]

    def write(self, head: fx.Node | None, backward: fx.Node | None) -> None:
        with self._node.graph.inserting_before(self._node):
            results = self._write(head, backward)
        for node, values in results.items():
            replace_results(node, values)
        for node in results:
            node.graph.erase_node(node)

    def _write(self, head: fx.Node | None, backward: fx.Node | None) -> dict[fx.Node, dict[int, fx.Node]]:
        rows, (width, classes) = shape(self._x)[0], shape(self._weight)
        target = self._add(
            aten.reshape.default, (rows, 1), torch.int64, argument(self._node, "target"), [rows, 1]
        )
        ignored = self._add(
            aten.eq.Scalar, (rows, 1), torch.bool, target, argument(self._node, "ignore_index")
        )
        xs = self._split_rows(self._x)
        places = self._split_rows(self._like(aten.masked_fill.Scalar, target, ignored, 0))
        if backward:
            wanted, options = argument(backward, "wanted"), {"dtype": torch.int64, "device": self._device}
            numbers = self._add(aten.arange.default, (classes,), torch.int64, classes, **options)
            targets = self._split_rows(self._like(aten.masked_fill.Scalar, target, ignored, -1))
            grads = self._split_rows(self._cast(argument(backward, "grad"), self._wide))
            given = [] if head else self._split_rows(argument(backward, "logsumexp"))
            transposed = self._add(aten.permute.default, (classes, width), self._narrow, self._weight, [1, 0])
        totals, picks, x_grads, bias_grads = (list[fx.Node]() for _ in range(4))
        weight_grad = part = None
        for index, x in enumerate(xs):
            self._tile = index + 1
            product = self._matmul(x, self._weight, self._bias)
            logits = self._logits(product)
            if head:
                picks.append(self._column(aten.gather.default, logits, 1, places[index]))
                totals.append(self._logsumexp(logits))
            if not backward:
                continue
            total = totals[-1] if head else given[index]
            if head and self._axes:
                # Again from the product, so that a fused kernel need not write them out before the wait.
                total, logits = self._over_ranks(total), self._logits(product)
            is_target = self._add(aten.eq.Tensor, shape(logits), torch.bool, numbers, targets[index])
            grad = self._cast(self._gradient(logits, total, is_target, grads[index]), self._narrow)
            if wanted[0]:
                x_grads.append(self._matmul(grad, transposed))
            if wanted[2]:
                term = self._add(aten.sum.dim_IntList, (classes,), self._wide, grad, [0], dtype=self._wide)
                bias_grads.append(self._like(aten.add.Tensor, term, bias_grads[-1]) if index else term)
            if wanted[1]:
                weight_grad, part = self._weight_gradient(weight_grad, part, index, grad, x)
        self._tile, results = 0, dict[fx.Node, dict[int, fx.Node]]()
        if backward:
            results[backward] = {0: self._join(x_grads)} if wanted[0] else {}
            results[backward] |= {1: self._cast(weight_grad, self._narrow)} if weight_grad else {}
            results[backward] |= {2: self._cast(bias_grads[-1], self._narrow)} if wanted[2] else {}
        if head:
            picked = self._like(aten.masked_fill.Scalar, self._join(picks), ignored, -math.inf)
            results[head] = {0: self._join(totals), 1: picked}
        return results

    def _logits(self, product: fx.Node) -> fx.Node:
        logits = self._cast(product, self._wide)
        if self._scale != 1:
            logits = self._like(aten.mul.Tensor, logits, self._scale)
        if self._cap is not None:
            logits = self._like(aten.mul.Tensor, self._like(aten.tanh.default, logits), self._cap)
        return logits

    def _logsumexp(self, logits: fx.Node) -> fx.Node:
        top = self._column(aten.amax.default, logits, [1], True)
        top = self._like(aten.nan_to_num.default, top, math.nan, 0.0, 0.0)
        terms = self._like(aten.exp.default, self._like(aten.sub.Tensor, logits, top))
        total = self._like(aten.log.default, self._column(aten.sum.dim_IntList, terms, [1], True))
        return self._like(aten.add.Tensor, total, top)

    def _gradient(self, logits: fx.Node, total: fx.Node, is_target: fx.Node, grad: fx.Node) -> fx.Node:
        """(softmax - one_hot) * -grad * scale, and under a cap also times cap - logits^2 / cap"""
        factor = self._like(aten.mul.Tensor, grad, -self._scale)
        if self._cap is not None:
            square = self._like(aten.mul.Tensor, logits, logits)
            slope = self._like(aten.rsub.Scalar, square, self._cap, 1 / self._cap)
            factor = self._like(aten.mul.Tensor, slope, factor)
        softmax = self._like(aten.exp.default, self._like(aten.sub.Tensor, logits, total))
        return self._like(aten.mul.Tensor, self._like(aten.add.Tensor, softmax, is_target, alpha=-1), factor)

    def _over_ranks(self, total: fx.Node) -> fx.Node:
        """The logsumexp over all classes, from each rank's over its own."""
        group, near, graph = self._mesh.group(self._axes, self._rank), info(self._node), total.graph
        kind = TensorType((len(group), *shape(total)), self._wide)
        runs = tuple(((member, member + 1),) for member in range(len(group)))
        spec = TensorSpec(kind.shape, kind.dtype, receive=SplitSizes((1, len(group), shape(total)[0]), runs))
        collective = Collective("all_gather", self._axes)
        exchange = Exchange(collective, self._rank, group, (spec,), str(near.origin))
        start = call(
            graph, collectives.start, (total,), near.beside(None, collective=collective, exchange=exchange)
        )
        wait = call(graph, collectives.wait, (start,), near.beside((kind,), collective=collective))
        totals = self._add(operator.getitem, kind.shape, kind.dtype, wait, 0)
        return self._add(aten.logsumexp.default, shape(total), self._wide, totals, [0])

    def _split_rows(self, value: fx.Node) -> list[fx.Node]:
        kinds = tuple(
            TensorType((rows, *shape(value)[1:]), tensor_type(value).dtype) for rows in self._lengths
        )
        tiles = call_beside(self._node, kinds, aten.split_with_sizes.default, value, self._lengths)
        return [
            self._add(operator.getitem, kind.shape, kind.dtype, tiles, index)
            for index, kind in enumerate(kinds)
        ]

    def _join(self, tiles: Sequence[fx.Node]) -> fx.Node:
        sizes = shape(self._x)[0], shape(tiles[0])[1]
        return self._add(aten.cat.default, sizes, tensor_type(tiles[0]).dtype, list(tiles))

    def _matmul(self, left: fx.Node, right: fx.Node, bias: fx.Node | None = None) -> fx.Node:
        op, *args = (aten.addmm.default, bias, left, right) if bias else (aten.mm.default, left, right)
        return self._add(op, (shape(left)[0], shape(right)[1]), self._narrow, *args)

    def _cast(self, value: fx.Node, dtype: torch.dtype) -> fx.Node:
        return cast(value, dtype, info(self._node).beside(None, tile=self._tile))

    def _column(self, op: Any, logits: fx.Node, *args: Any) -> fx.Node:
        return self._add(op, (shape(logits)[0], 1), self._wide, logits, *args)

    def _like(self, op: Any, value: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        return self._add(op, shape(value), tensor_type(value).dtype, value, *args, **kwargs)

    def _add(self, op: Any, sizes: Shape, result_dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> fx.Node:
        node_info = info(self._node).beside(TensorType(sizes, result_dtype), tile=self._tile)
        return call(self._node.graph, op, args, node_info, kwargs)

    def _weight_gradient(
        self, total: Any, part: Any, index: int, grad: fx.Node, x: fx.Node
    ) -> tuple[Any, Any]:
        """Add a tile's term to `part`, and that to `total` once it has all the terms that it can take."""
        sizes, count = shape(self._weight)[::-1], len(self._lengths)
        terms = count if self._narrow == self._wide else _NARROW_TERMS

        def empty(dtype: torch.dtype) -> fx.Node:
            return self._add(
                aten.empty.memory_format, sizes, dtype, list(sizes), dtype=dtype, device=self._device
            )

        transposed = self._add(aten.permute.default, shape(grad)[::-1], self._narrow, grad, [1, 0])
        part = self._like(mm_into, part or empty(self._narrow), transposed, x, part is not None)
        if count <= terms:
            return part, part
        if (index + 1) % terms and index + 1 < count:
            return total, part
        return self._like(accumulate, total or empty(self._wide), part, "sum", total is not None), None
