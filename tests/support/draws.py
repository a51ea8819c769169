"""Seeded draws of a small model, a batch and a spec whose layouts need make no sense."""

import os
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from shardfx import parse
from shardfx.compiler.spec.values import USUAL_CHUNKS
from tests.support.specs import SCHEDULES

DRAWS = int(os.environ.get("SHARDFX_DRAWS", 60))


class Feedforward(nn.Module):
    def __init__(self, width, rng):
        super().__init__()
        hidden, self.gated = rng.randint(1, 7), rng.random() < 0.5
        self.up = nn.Linear(width, hidden * (1 + self.gated), bias=rng.random() < 0.7)
        self.down = nn.Linear(hidden, width, bias=rng.random() < 0.7)

    def forward(self, x, mask):
        y = self.up(x)
        if self.gated:
            gate, y = y.chunk(2, -1)
            y = y * gate.sigmoid()
        return x + self.down(functional.gelu(y))


class Attention(nn.Module):
    def __init__(self, width, rng):
        super().__init__()
        self.kv_heads, self.size = rng.randint(1, 3), rng.choice([2, 4])
        self.heads, self.style = self.kv_heads * rng.randint(1, 2), rng.choice(["causal", "masked", "manual"])
        self.qkv = nn.Linear(width, (self.heads + 2 * self.kv_heads) * self.size)
        self.out = nn.Linear(self.heads * self.size, width)

    def forward(self, x, mask):
        parts = self.qkv(x).split([n * self.size for n in (self.heads, self.kv_heads, self.kv_heads)], -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        if self.style == "manual":
            k, v = (it.repeat_interleave(self.heads // self.kv_heads, 1) for it in (k, v))
            y = (q @ k.mT).masked_fill(~mask[:, None, None], -1e9).softmax(-1) @ v
        else:
            options = {"is_causal": True} if self.style == "causal" else {"attn_mask": mask[:, None, None]}
            y = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        return self.out(y.transpose(1, 2).flatten(2)) + x


class Norm(nn.Module):
    def __init__(self, width, rng):
        super().__init__()
        self.norm = rng.choice([nn.LayerNorm, nn.RMSNorm])(width, eps=0.1)
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, mask):
        return self.norm(x) / self.temperature


class Convolution(nn.Module):
    def __init__(self, width, rng):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1, groups=rng.choice([1, width]))

    def forward(self, x, mask):
        return self.conv(x.mT).mT.tanh()


class Shuffle(nn.Module):
    """Views, slices and writes that cut across splits."""

    def __init__(self, width, rng):
        super().__init__()
        self.style, self.scale = rng.randrange(6), nn.Parameter(torch.randn(width))

    def forward(self, x, mask):
        batch, seq, width = x.shape
        if self.style == 0:
            x = x.reshape(batch, width, seq).transpose(1, 2)
        elif self.style == 1:
            x = torch.cat([x[..., width // 2 :], -x[..., : width // 2]], -1)
        elif self.style == 2:
            x = x.clone()
            x[:, :1] = 0
        elif self.style == 3:
            x = x - x.mean(1, keepdim=True) * 0.5 + x.amax(-1, keepdim=True) * 0.1
        elif self.style == 4:
            x = x.cumsum(1) * mask[..., None] + torch.arange(seq, dtype=x.dtype)[:, None] / 10
        else:
            x = functional.dropout(x, 0.25)
        return x * self.scale


class Mixer(nn.Module):
    """Each row's result depends on the other rows."""

    def __init__(self, width, rng):
        super().__init__()
        self.norm = nn.BatchNorm1d(width, eps=0.1) if rng.random() < 0.5 else None

    def forward(self, x, mask):
        if self.norm and x[..., 0].numel() > 1:
            return self.norm(x.mT).mT
        rows = x.mean(1)
        return x + ((rows @ rows.T).softmax(-1) @ rows)[:, None]


class Drawn(nn.Module):
    def __init__(self, rng, mixing):
        super().__init__()
        width, self.vocabulary = rng.choice([2, 3, 4, 6, 8]), rng.choice([3, 5, 8, 12])
        kinds = [Feedforward, Feedforward, Attention, Attention, Norm, Convolution, Shuffle, Shuffle]
        self.embed = nn.Embedding(self.vocabulary, width, padding_idx=rng.choice([None, 1]))
        count = rng.randint(2, 4)
        self.layers = nn.ModuleList(rng.choice(kinds + [Mixer] * mixing)(width, rng) for _ in range(count))
        self.unused = nn.Linear(2, 3)
        self.head = nn.Linear(width, self.vocabulary)
        self.skip, self.decay, self.again = (rng.random() < 0.3 for _ in range(3))
        if rng.random() < 0.4:
            self.head.weight = self.embed.weight
        if rng.random() < 0.2:
            rng.choice([self.embed, *self.layers]).requires_grad_(False)

    def forward(self, ids, mask, labels):
        x = first = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask)
        if self.again:
            x = self.layers[0](x, mask)
        logits = self.head(x + first if self.skip else x)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.decay:
            loss = loss + 0.1 * self.head.weight.square().sum()
        return loss, {"logits": logits, "right": (logits.argmax(-1) == labels).sum()}


@dataclass
class Draw:
    model: nn.Module
    example: dict
    spec: str
    mode: str
    rows: dict | None

    @staticmethod
    def loss(model, **example):
        return model(**example)

    @property
    def world_size(self):
        return parse(self.spec).build_mesh(None).world_size


def layout(rng, ndim, axes, ordered=False):
    dims = [[] for _ in range(ndim)]
    for axis in axes if ordered else rng.sample(axes, len(axes)):
        if rng.random() < 0.6:
            rng.choice(dims).append(axis)
    return "(" + ", ".join(f"({', '.join(dim)},)" if dim else "_" for dim in dims) + ")"


def batch_for(model, size):
    mask, labels = torch.rand(size) < 0.7, torch.randint(model.vocabulary, size)
    mask[:, 0] = True
    return {"ids": torch.randint(model.vocabulary, size), "mask": mask, "labels": labels.where(mask, -100)}


def draw(seed):
    rng = random.Random(seed)
    microbatches = rng.choice([1, 1, 2, 3, 5])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Drawn(rng, mixing=microbatches == 1).double()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.2
        size = (rng.choice([1, 2, 3, 4, 6, 7, 8]), rng.choice([1, 3, 4, 6]))
        example = batch_for(model, size)

    sizes = dict(
        zip("abc", rng.choice([(2,), (3,), (4,), (2, 2), (3, 2), (2, 3), (1, 4), (2, 1, 2)]), strict=False)
    )
    axes, lines, rows = list(sizes), [], None
    if rng.random() < 0.15:
        lines.append("input ** (a, ...)")
        owners = [rng.randrange(sizes["a"]) for _ in range(size[0])]
        rows = dict.fromkeys(example, tuple(map(owners.count, range(sizes["a"]))))
    else:
        lines.append(f"input ** {layout(rng, 2, axes)}")
        if rng.random() < 0.2:
            lines.append(f"input {rng.choice(list(example))} {layout(rng, 2, axes)}")
    density = rng.choice([0, 0.3, 0.9])
    for name, parameter in model.named_parameters():
        if parameter.dim() and rng.random() < density:
            lines.append(f"param {name} {layout(rng, parameter.dim(), axes, ordered=True)}")
    for name in ["embed", "head", *(f"layers.{index}" for index in range(len(model.layers)))]:
        if rng.random() < 0.2:
            lines.append(f"output {name} {layout(rng, 3, axes)}")
    if rng.random() < 0.5:
        lines.append(f"fsdp ({', '.join(axes[: rng.randint(1, 2)])},) stage={rng.randint(1, 3)}")
    if rng.random() < 0.2:
        lines.append("recompute layers.*")
    lines += [f"microbatches {microbatches}", rng.choice(["", "bucket off", "bucket 300B"])]
    lines.append(
        f"prefetch forward={rng.randint(0, 2)} backward={rng.randint(0, 2)} at={rng.choice(['pre', 'post'])}"
    )
    if rng.random() < 0.4:
        schedule = rng.choice(SCHEDULES)
        chunks = USUAL_CHUNKS.get(schedule, 1)
        starts = [*(f"layers.{index}" for index in range(len(model.layers))), "head"]
        sizes["pp"] = rng.randint(2, min(4, (len(starts) + 1) // chunks))
        split = (
            f" split={','.join(rng.sample(starts, sizes['pp'] * chunks - 1))}" if rng.random() < 0.7 else ""
        )
        lines.append(f"pipeline pp schedule={schedule}{split}")
    order = list(sizes.items())
    if "pp" in sizes:
        order.insert(rng.randrange(len(order)), order.pop())
    lines.insert(0, "mesh " + " ".join(f"{axis}={size}" for axis, size in order))
    mode = rng.choice(["train"] * 5 + ["evaluate"])
    lines += ["overlap on"] * (rng.random() < 0.4)
    return Draw(model, example, "\n".join(lines), mode, rows)
