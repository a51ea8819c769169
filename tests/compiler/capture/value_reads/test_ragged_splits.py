"""Rows that are split by `counts.tolist()`, and joined again."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support.simulated import assert_parity, compile_call

X = {"x": torch.randn(10, 4, generator=torch.Generator().manual_seed(0))}


class Routed(nn.Module):
    def __init__(self, apply):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.router, self.stacked = apply, nn.Linear(4, 3), nn.Parameter(torch.randn(3, 4, 4))
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)) for _ in range(3)
        )

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        order = choices.argsort(stable=True)
        counts = functional.one_hot(choices, 3).sum(0).tolist()
        return (self.run(self, x[order], counts) * weights[order, None]).square().mean()


def by_weight(self, rows, counts):
    return torch.cat(
        [functional.linear(it, self.stacked[at]) for at, it in enumerate(rows.split(counts, dim=0))]
    )


def by_module(self, rows, counts):
    return torch.cat(
        [expert(it) * 2 for expert, it in zip(self.experts, torch.split(rows, counts), strict=True)]
    )


@pytest.mark.parametrize("apply", [by_weight, by_module])
def test_a_layer_for_each_part_gives_one_process_s_numbers(apply):
    assert_parity(Routed(apply), "mesh dp=2\ninput x (dp, _)\nfsdp dp", X)


@pytest.mark.parametrize(
    "apply",
    [
        lambda self, rows, counts: rows * 2 if counts[0] == 0 else by_weight(self, rows, counts),
        lambda self, rows, counts: by_weight(self, rows, counts) * max(counts),
        lambda self, rows, counts: torch.cat(rows.split(counts)[::-1]),
        lambda self, rows, counts: torch.cat([it * at for at, it in enumerate(rows.split(counts))]),
        lambda self, rows, counts: rows[: counts[0]],
        lambda self, rows, counts: rows,
    ],
)
def test_any_other_use_of_the_counts_is_refused(apply):
    with pytest.raises(shardfx.CompileError, match="reads the value of a tensor in Python"):
        compile_call(Routed(apply), "mesh dp=1", X)
