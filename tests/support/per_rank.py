"""Drawn models that mix samples and take other paths on each data shard, against DDP's arithmetic."""

import copy
import random
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import shardfx
from tests.support import parity

WIDTH = 8
# Each mixes the samples of `h`, or uses their positions. `index` has one sample's number for each sample.
MIXERS = {
    "none": lambda h, index: h,
    "flip": lambda h, index: h + h.flip(0),
    "roll": lambda h, index: h * h.roll(1, 0),
    "centre": lambda h, index: h - h.mean(0),
    "similarity": lambda h, index: (h @ h.T).softmax(-1) @ h,
    "edges": lambda h, index: h.index_add(0, index, h.tanh()),
    "pick": lambda h, index: h[index] + h,
    "running": lambda h, index: h.cumsum(0) / 2,
    "last": lambda h, index: h + h[-1],
}


class Block(nn.Module):
    def __init__(self, mixer, normed):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)
        self.norm, self.mixer = nn.BatchNorm1d(WIDTH) if normed else nn.LayerNorm(WIDTH), mixer

    def forward(self, h, index):
        return MIXERS[self.mixer](h + self.down(self.up(self.norm(h)).tanh()), index)


class Net(nn.Module):
    def __init__(self, mixers, normed, tied):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        self.embed = nn.Linear(WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList(Block(mixer, normed and not at) for at, mixer in enumerate(mixers))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.unused = nn.Parameter(torch.ones(3))
        if tied:
            self.heads[0].weight = self.embed.weight

    def forward(self, x, index, images=None, task=0, order=None):
        h = self.embed(x)
        if images is not None:
            h = h + self.tower(images).mean(0)
        for at in order or range(len(self.layers)):
            h = self.layers[at](h, index)
        return self.heads[task](h)


def loss_of(model, **batch):
    return model(**batch).tanh().square().sum() / 10


@dataclass
class Draw:
    model: Net
    spec: str
    batches: list  # by step, then by data shard
    accumulation: int
    autograd: bool


def draw(seed, world_size):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    meshes = (
        ["dp=2"]
        if world_size == 2
        else ["dp=4", "rep=2 dp=2", "dp=2 tp=2", "tp=2 dp=2", "pp=2 dp=2", "dp=2 cp=2"]
    )
    mesh = rng.choice(meshes)
    shards, pipeline = 4 if mesh in meshes[:2] and world_size == 4 else 2, "pp" in mesh
    lines = [f"mesh {mesh}", f"input ** ({'(rep, dp)' if 'rep' in mesh else 'dp'}, ...)"]
    lines += ["input x (dp, cp)"] * ("cp" in mesh)
    if rng.random() < 0.7:
        axes = "(dp, cp)" if "cp" in mesh and rng.random() < 0.5 else "dp"
        lines.append(f"fsdp {axes} stage={rng.choice([1, 2, 3])}")
    if "tp" in mesh:
        lines += ["param **.up.weight (tp, _)", "param **.down.weight (_, tp)"]
        lines += ["output layers.* (dp, tp)"] * (rng.random() < 0.3)
    lines += [rng.choice(["bucket off", "bucket 1MiB", "bucket 200B"])] * (rng.random() < 0.5)
    lines += ["recompute layers.*"] * (rng.random() < 0.2)
    microbatched = rng.random() < (0.8 if pipeline else 0.25)
    lines += ["microbatches 3"] * microbatched
    if pipeline:
        lines.append(
            f"pipeline pp schedule={rng.choice(['1f1b', 'gpipe', 'zero_bubble', 'interleaved', 'zbv'])}"
        )
    mixers = ["none" if microbatched else rng.choice(list(MIXERS)) for _ in range(3)]
    model = Net(mixers, normed=not microbatched and rng.random() < 0.4, tied=rng.random() < 0.3)
    varies = rng.random() < 0.8

    def batch(first):
        rows = rng.choice([3, 4, 5] if not microbatched else [2, 4, 5])
        made = {"x": torch.randn(rows, WIDTH), "index": torch.randint(rows, (rows,))}
        if first or (varies and rng.random() < 0.5):
            made["images"] = torch.randn(7, 3)
        if varies and not first:
            made["task"] = rng.randrange(2)
            if not pipeline and rng.random() < 0.4:
                made["order"] = tuple(rng.choices(range(3), k=rng.randint(1, 3)))
        return made

    batches = [[batch(not step and not shard) for shard in range(shards)] for step in range(4)]
    accumulation, autograd = rng.choice([1, 2]), rng.random() < 0.5
    lines += ["overlap on"] * (rng.random() < 0.6)
    return Draw(model, "\n".join(lines), batches, accumulation, autograd)


def as_ddp(drawn):
    """One copy of the model for each shard, with DDP's averaging and its broadcast of buffers."""
    models, history, broadcasts = [copy.deepcopy(drawn.model) for _ in drawn.batches[0]], [], True
    for step, batches in enumerate(drawn.batches):
        for model in models[1:] if broadcasts else ():
            for own, first in zip(model.buffers(), models[0].buffers(), strict=True):
                own.copy_(first)
        losses = [loss_of(model, **batch) for model, batch in zip(models, batches, strict=True)]
        torch.autograd.backward(losses)
        broadcasts, grads = (step + 1) % drawn.accumulation == 0, None
        if broadcasts:
            grads = {}
            for copies in zip(*(model.named_parameters() for model in models), strict=True):
                terms = [parameter.grad for _, parameter in copies if parameter.grad is not None]
                grads[copies[0][0]] = mean = sum(terms) / len(models) if terms else None
                for _, parameter in copies:
                    parameter.data -= 0 if mean is None else 0.02 * mean
                    parameter.grad = None
        buffers = [copy.deepcopy(dict(model.named_buffers())) for model in models]
        history.append(([loss.detach() for loss in losses], grads, buffers))
    return history


def check(seed, statements="", draw=draw):
    """On every rank: train the draw for `seed`, and compare every step with DDP's."""
    drawn = draw(seed, dist.get_world_size())
    drawn.spec += f"\n{statements}"
    expected, options = as_ddp(drawn), {"autograd": True} if drawn.autograd else {"loss": loss_of}
    with warnings.catch_warnings(action="ignore", category=shardfx.ShardfxWarning):
        example = drawn.batches[0][0] if "pipeline" in drawn.spec else None
        transport = "native" if seed % 3 == 0 else ""
        sharded = parity.compile_over(
            transport, drawn.model, drawn.spec, per_rank=True, example=example, timeout=10, **options
        )
        optimizer, (index, _) = torch.optim.SGD(sharded.parameters(), lr=0.02), sharded.data_shard
        for step, (batches, (losses, grads, buffers)) in enumerate(zip(drawn.batches, expected, strict=True)):
            with sharded.no_sync() if grads is None else torch.enable_grad():
                if drawn.autograd:
                    (loss := loss_of(sharded, **batches[index])).backward()
                else:
                    loss = sharded.forward_backward(**batches[index])
            place = f"seed {seed}, step {step}, {drawn.spec!r}"
            parity.assert_close(
                [loss.detach(), dict(sharded.named_buffers())], [losses[index], buffers[index]], place
            )
            if grads is not None:
                parity.assert_close(sharded.full_grads(), grads, place)
                optimizer.step()
                optimizer.zero_grad()
