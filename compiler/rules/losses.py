"""Losses. A mean over shards is a sum over them, divided by a count over the whole batch."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, shape
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.rules.builders import alike, aten, by_name, contiguous, dims, relate, shape_of, widened
from shardfx.compiler.rules.local_index import slots
from shardfx.compiler.rules.table import expansion, rule

_NONE, _MEAN, _SUM = range(3)


def _is_mean(node: fx.Node) -> bool:
    return bool(argument(node, "reduction") == _MEAN)


def _classified(node: fx.Node) -> tuple[dict[str, list[Name]], list[Name]]:
    """Names for a classification loss's arguments, and for its samples."""
    samples = dims(len(shape_of(node)) - 1)
    scores = [*samples[:1], "class", *samples[1:]]
    return {"self": scores, "target": samples, "weight": ["class"], "grad_output": samples}, samples


def _nll_shard(local: Local) -> fx.Node:
    # The backward kernel for images lays its result out like the scores, and then demands it contiguous.
    changed = contiguous(local, "self") if local.node.target is aten.nll_loss2d_backward.default else {}
    if not local.is_split("class"):
        return local.same(**changed)
    sizes = shape_of(local.node)
    dim = min(1, len(sizes) - 1)
    target = slots(local, local.arg("target"), "class", sizes[dim], ignored=local.arg("ignore_index"))
    return local.same(**changed, target=target, ignore_index=shape(local.arg("self"))[dim])


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(node: fx.Node) -> Rule:
    if _is_mean(node):
        return relate(node, {})
    ins, samples = _classified(node)
    return relate(node, ins, samples, local=_nll_shard)


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(node: fx.Node) -> Rule:
    ins, _ = _classified(node)
    return relate(node, ins, ins["self"], local=_nll_shard)


def _nll_mean(
    op: Any, x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, _: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Expand a mean NLL loss into a sum divided by a count.

    The count comes from the labels alone, so backward need not wait for any microbatch's forward.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    ignored = target == ignore_index
    if weight is None:
        count = (~ignored).sum().to(wide)
    else:
        count = weight[target.long().masked_fill(ignored, 0)].masked_fill(ignored, 0).sum(dtype=wide)
    total = op(x, target, weight, _NONE, ignore_index)[0].sum(dtype=wide)
    return (total / count).to(x.dtype), count.to(x.dtype)


for _op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
    expansion(_op, when=_is_mean)(functools.partial(_nll_mean, _op))


_ELEMENTWISE = {
    aten.binary_cross_entropy.default: aten.binary_cross_entropy_backward.default,
    aten.binary_cross_entropy_with_logits.default: None,
    aten.huber_loss.default: aten.huber_loss_backward.default,
    aten.mse_loss.default: aten.mse_loss_backward.default,
    aten.smooth_l1_loss.default: aten.smooth_l1_loss_backward.default,
    aten.soft_margin_loss.default: aten.soft_margin_loss_backward.default,
}
_BACKWARDS = tuple(filter(None, _ELEMENTWISE.values()))


@rule(*_ELEMENTWISE, *_BACKWARDS)
def elementwise_loss(node: fx.Node) -> Rule:
    count = max(len(shape_of(node)), len(shape_of(node, "target")))
    return relate(node, {}) if _is_mean(node) else alike(node, dims(count))


def _elementwise_mean(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(**by_name(op, args, kwargs) | {"reduction": _NONE}).mean()


def _elementwise_mean_backward(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = by_name(op, args, kwargs)
    # In fp16, a scaled loss's gradient overflows unless it is divided first.
    wide = {name: widened(value) for name, value in given.items() if isinstance(value, torch.Tensor)}
    return (op(**given | wide | {"reduction": _SUM}) / given["self"].numel()).to(given["self"].dtype)


for _op in _ELEMENTWISE:
    expansion(_op, when=_is_mean)(functools.partial(_elementwise_mean, _op))
for _op in _BACKWARDS:
    expansion(_op, when=_is_mean)(functools.partial(_elementwise_mean_backward, _op))
