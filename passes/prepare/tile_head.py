"""Make a head and its cross-entropy one op, to run in tiles, if the logits are large and have no other use.

Needs a simplified graph. Between the head and the loss there may be casts, a factor, a soft cap, and reshapes
and slices of the rows, which move to the head's input. The loss itself stays, on a single class.

    nll_loss(log_softmax(x @ w), y)   =>   total, picked = head(x, w, y); nll_loss(picked - total, 0)
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.build import call_beside, cast, full
from shardfx.compiler.ir.edit import ancestors, hoist
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    body,
    info,
    operands,
    phase,
    remove_dead,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.queries import REARRANGEMENTS, Dependencies, is_cast
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.ops.head import HEAD, HEAD_BACKWARD
from shardfx.compiler.rules import expansion_for
from shardfx.passes.prepare.decompose import expand

aten = torch.ops.aten

# Of one rank's logits in float32. About three such tensors would be alive at once.
HOST_LIMIT_BYTES, DEVICE_LIMIT_BYTES = 2**28, 2**30
_FACTORS: dict[Any, int] = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_DERIVATIVES: dict[Any, Any] = {
    aten.tanh_backward.default: aten.tanh.default,
    aten.slice_backward.default: aten.slice.Tensor,
}


def tile_head(graph: fx.Graph, parts: int, device: torch.device) -> None:
    """Rewrite losses over large logits so that the logits can be computed in tiles.

    `parts` is the number of ranks and microbatches that the rows will be split over.
    """
    losses = []
    for node in body(graph):
        if logit_bytes(node) > limit_bytes(device) * parts and (match := _match(node)):
            _rewrite(match, device)
            losses.append(node)
    remove_dead(graph)
    if losses:
        expand(graph, losses, device)  # a mean then counts its labels without the logits
        _count_labels_first(graph)


def _count_labels_first(graph: fx.Graph) -> None:
    """Move the forward values that a head's gradient needs before the head, for its tiles to use."""
    dependencies = Dependencies.of(graph)
    for backward in graph.find_nodes(op="call_function", target=HEAD_BACKWARD):
        if (grad := argument(backward, "grad")) not in dependencies.params:
            needed = ancestors([grad], lambda node: node.op == "call_function")
            head = argument(backward, "logsumexp").all_input_nodes[0]
            hoist([node for node in needed if phase(node) == "forward"], head)


def limit_bytes(device: torch.device) -> int:
    return HOST_LIMIT_BYTES if device.type == "cpu" else DEVICE_LIMIT_BYTES


def logit_bytes(node: fx.Node) -> int:
    """Return the logits' size in float32 if the node is a loss without class weights, and else 0."""
    if node.target is not aten.nll_loss_forward.default or argument(node, "weight") is not None:
        return 0
    return 4 * math.prod(map(hint, shape(node.all_input_nodes[0])))


@dataclass
class _Match:
    loss: fx.Node
    product: fx.Node  # the head's matmul
    steps: list[fx.Node]  # from there to the log-softmax
    loss_backward: fx.Node | None = None
    steps_back: list[fx.Node] = field(default_factory=list)
    grads: dict[fx.Node, tuple[int, bool]] = field(default_factory=dict)  # which result, and if transposed


def _meaning(node: fx.Node) -> tuple[Any, ...] | None:
    """Return a key that is equal for a step on the logits and its derivative, or None if it cannot tile."""
    target = _DERIVATIVES.get(node.target, node.target)
    if target is aten.slice.Tensor:
        dim = argument(node, "dim") % len(shape(node))
        cuts_rows = dim < len(shape(node)) - 1
        return (target, dim, argument(node, "start"), argument(node, "step")) if cuts_rows else None
    if target is aten.reshape.default:
        return () if shape(node)[-1:] == shape(node.all_input_nodes[0])[-1:] else None
    if target in _FACTORS and type(node.args[1]) in (int, float) and node.args[1]:
        return (argument(node, "other") ** _FACTORS[target],)
    return (target,) if target is aten.tanh.default else () if is_cast(node) else None


def _match(loss: fx.Node) -> _Match | None:
    softmax = argument(loss, "self")
    softmax = softmax.args[0] if is_cast(softmax) else softmax
    is_softmax = softmax.target is aten._log_softmax.default
    if not (is_softmax and len(shape(softmax)) == 2 and softmax.args[1] in (1, -1)):
        return None
    steps, node = list[fx.Node](), softmax.args[0]
    while node.op == "call_function" and _meaning(node) is not None:
        steps.insert(0, node)
        node = node.args[0]
    biased = node.target is aten.addmm.default and not node.kwargs and shape(node.args[0]) == shape(node)[1:]
    caps = [step for step in steps if step.target is aten.tanh.default]
    if not (node.target is aten.mm.default or biased) or len(caps) > 1:
        return None
    match = _Match(loss, node, steps)
    large = {node, *steps, softmax, argument(loss, "self")}
    for user in argument(loss, "self").users:
        if user.target is aten.nll_loss_backward.default and user.args[2:6] == loss.args[1:]:
            match.loss_backward = user
            large |= _match_backward(match, user, softmax)
    meanings = [list(filter(None, map(_meaning, chain))) for chain in (steps, match.steps_back[::-1])]
    mirrored = match.loss_backward is None or (match.grads and meanings[0] == meanings[1])
    is_private = {user for value in large for user in value.users} <= {*large, *match.grads, loss}
    return match if mirrored and is_private and phase(node) == "forward" else None


def _match_backward(match: _Match, node: fx.Node, softmax: fx.Node) -> set[fx.Node]:
    """Follow the gradient from the loss to the head's operands. Return the nodes on the way."""
    path, user = {node}, next(iter(node.users), node)
    if is_cast(user):
        path, user = path | {user}, next(iter(user.users), user)
    if user.target is not aten._log_softmax_backward_data.default or user.args[1] is not softmax:
        return path
    node = user
    path.add(node)
    while len(node.users) == 1 and _meaning(user := next(iter(node.users))) is not None:
        match.steps_back.append(node := user)
    if shape(node) != shape(match.product):
        return path
    x, weight = match.product.args[-2:]
    transposes = [user for user in node.users if user.target is aten.permute.default]
    for user in (*node.users, *(reader for view in transposes for reader in view.users)):
        if user.target is aten.mm.default:
            left, right = user.args
            if left is node and _is_transpose(right, weight):
                match.grads[user] = 0, False
            elif (left in transposes and right is x) or (right is node and _is_transpose(left, x)):
                match.grads[user] = 1, right is node
        elif user.target is aten.sum.dim_IntList and user.args[:2] == (node, [0]) and not user.kwargs:
            match.grads[user] = 2, False
    return {*path, *match.steps_back, *transposes}


def _is_transpose(first: Any, second: Any) -> bool:
    """Whether one matrix is the other's transpose. A simplified graph has no permute of a permute."""
    return any(
        a.target is aten.permute.default and a.args[0] is b for a, b in ((first, second), (second, first))
    )


def _on_rows(value: fx.Node, steps: list[fx.Node]) -> fx.Node:
    """Return `value` after those of `steps` that rearrange rows."""
    for step in steps:
        kind = TensorType((*shape(step)[:-1], shape(value)[-1]), tensor_type(value).dtype)
        if step.target in (*REARRANGEMENTS, aten.slice_backward.default) and kind.shape != shape(value):
            value = call_beside(step, kind, step.target, value, list(kind.shape), *step.args[2:])
        elif step.target is aten.slice.Tensor:
            value = call_beside(step, kind, step.target, value, *step.args[1:])
    return value


def _scale_and_cap(steps: list[fx.Node]) -> tuple[float, float | None]:
    factors = [1.0]
    for step in steps:
        if step.target is aten.tanh.default:
            factors.append(1.0)
        elif step.target in _FACTORS:
            factors[-1] *= argument(step, "other") ** _FACTORS[step.target]
    return factors[0], factors[1] if len(factors) > 1 else None


def _rewrite(match: _Match, device: torch.device) -> None:
    loss, product, graph = match.loss, match.product, match.loss.graph
    scores, target, ignored = (argument(loss, name) for name in ("self", "target", "ignore_index"))
    *biases, x, weight = operands(product)
    bias = biases[0] if biases else None
    column = TensorType((shape(scores)[0], 1), torch.promote_types(tensor_type(scores).dtype, torch.float32))
    narrow = replace(column, dtype=tensor_type(scores).dtype)
    with graph.inserting_before(loss):
        args = (_on_rows(x, match.steps), weight, bias, target, ignored, *_scale_and_cap(match.steps))
        head = call_beside(product, (column, column), HEAD, *args)
        total, picked = (call_beside(product, column, operator.getitem, head, index) for index in range(2))
        log_prob = call_beside(loss, column, aten.sub.Tensor, picked, total)
        log_prob = cast(log_prob, narrow.dtype, info(log_prob))
        # The one class is 0, and 1 stands for a target that is ignored.
        flags = call_beside(loss, TensorType(shape(target), torch.bool), aten.eq.Scalar, target, ignored)
        labels = cast(flags, torch.int64, info(flags))
    loss.args = (log_prob, labels, None, argument(loss, "reduction"), 1)
    if (grad := match.loss_backward) is None:
        return
    # It reads only the scores' shape, and the labels' count only for a mean.
    with graph.inserting_before(grad):
        scores = full(graph, 0, device, info(grad).beside(narrow))
        count = full(graph, 0, device, info(grad).beside(replace(narrow, shape=())))
    grad.args = (grad.args[0], scores, *loss.args[1:], grad.args[-1] if expansion_for(loss) else count)
    update(grad, type=narrow)
    first, wanted = min(match.grads), [index in dict(match.grads.values()) for index in range(3)]
    shapes = (shape(args[0]), shape(weight)[::-1], shape(weight)[1:])
    dtype = tensor_type(x).dtype
    kinds = tuple(TensorType(sizes, dtype) if wanted[index] else None for index, sizes in enumerate(shapes))
    with graph.inserting_before(first):
        backward = call_beside(first, kinds, HEAD_BACKWARD, *args, grad, total, wanted)
        # By this, `tile_logits` tells which head it belongs to.
        update(backward, origin=replace(info(first).origin, position=info(head).origin.position))
        for old, (index, transposed) in match.grads.items():
            new = call_beside(old, kinds[index], operator.getitem, backward, index)
            if transposed:
                new = call_beside(old, tensor_type(old), aten.permute.default, new, [1, 0])
            new = _on_rows(new, match.steps_back) if index == 0 else new
            if shape(new) != shape(old):
                new = call_beside(old, tensor_type(old), aten.reshape.default, new, list(shape(old)))
            old.replace_all_uses_with(new)
