"""The draws of `per_rank.py`, with code that cannot be traced in various places."""

import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import per_rank


def scaled_by_value(h):
    return h / (1 + h.detach().abs().max().item())


class ReadingBlock(per_rank.Block):
    def forward(self, h, index):
        return scaled_by_value(super().forward(h, index))


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, h, index, order=None):
        for at in order or range(len(self.layers)):
            h = self.layers[at](h, index)
        return h


class Untraceable(nn.Module):
    """With `reads="images"`, only a data shard that has images reaches the line that cannot be traced."""

    def __init__(self, net, reads, checkpoints, stacked):
        super().__init__()
        self.tower, self.embed, self.heads, self.unused = net.tower, net.embed, net.heads, net.unused
        self.add_module(*(("stack", Stack(net.layers)) if stacked else ("layers", net.layers)))
        self.reads, self.checkpoints = reads, checkpoints

    def forward(self, x, index, images=None, task=0, order=None):
        h = self.embed(x)
        if images is not None:
            h = (
                h
                + self.tower(images[images[:, 0] >= images[:, 0].median()].t().contiguous().t()).cumsum(0)[-1]
            )
        if self.reads == "always":
            h = scaled_by_value(h) * self.heads[1].bias
        if not hasattr(self, "stack"):
            calls = [self.layers[at] for at in order or range(len(self.layers))]
        elif order:  # none, one or two calls
            calls = [functools.partial(self.stack, order=order[:2])] * (len(order) - 1)
        else:
            calls = [self.stack]
        for call in calls:
            if self.checkpoints is None:
                h = call(h, index)
            else:
                h = checkpoint(call, h, index, use_reentrant=self.checkpoints == "reentrant")
        return self.heads[task](h)


def draw(seed, world_size):
    drawn, rng = per_rank.draw(seed, world_size), random.Random(-seed)
    net, pipeline = drawn.model, "pipeline" in drawn.spec
    has_buffers = any(True for _ in net.buffers())
    checkpoints = None if has_buffers or pipeline else rng.choice([None, None, "reentrant", "plain"])
    stacked = pipeline or seed % 3 != 1
    drawn.model = Untraceable(net, rng.choice(["always", "images"]), checkpoints, stacked)
    drawn.model.tower.requires_grad_(rng.random() < 0.8)
    if pipeline:
        drawn.spec = drawn.spec.replace("interleaved", "1f1b").replace("zbv", "gpipe")
    elif rng.random() < 0.3:
        net.layers[1].__class__ = ReadingBlock
    if not pipeline:
        drawn.spec += rng.choice(
            ["", "", "\neager layers.0", "\neager **", "\nprefetch forward=2 backward=0"]
        )
    if stacked:
        drawn.spec = drawn.spec.replace(" layers.", " stack.layers.")
    if stacked and "pp" not in drawn.spec and "tp" not in drawn.spec and rng.random() < 0.4:
        net.layers[2].up, net.layers[2].down = (nn.Linear(per_rank.WIDTH, per_rank.WIDTH) for _ in range(2))
        net.layers[2].up.weight = net.embed.weight
    drawn.spec += "\noffload params **" * (rng.random() < 0.15)
    # Each shard keeps its sizes, since tracing every module for varying ones would take most of the time.
    for batches in drawn.batches:
        for batch, first in zip(batches, drawn.batches[0], strict=True):
            batch |= {"x": torch.randn(first["x"].shape, dtype=torch.float64), "index": first["index"]}
            batch |= {"images": batch["images"].double()} if "images" in batch else {}
    drawn.model.double()
    return drawn
