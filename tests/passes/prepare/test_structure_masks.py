"""Masks are read from the graph, however they are written, and give the dense mask's numbers."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfx.compiler.ir.graph import argument, body, result_types, shape
from shardfx.compiler.ops.attention import ATTENTION_OPS
from tests.support import simulated
from tests.support.models import build, pretrained_class, text
from tests.support.varying import Varying

N = 7
CP = "mesh cp=2\ninput ** (_, cp, ...)"


class Masked(nn.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.make_mask, self.project = make_mask, nn.Linear(8, 8)

    def forward(self, x, ids):
        x, positions = self.project(x).transpose(1, 2), torch.arange(N)
        mask = self.make_mask(positions[:, None], positions[None], ids)
        return functional.scaled_dot_product_attention(x, x, x, mask).square().sum()


def structures(program):
    """The limits of each attention op, whether it has documents, and the last dims of its mask."""
    return {
        (
            argument(node, "behind"),
            argument(node, "ahead"),
            argument(node, "key_documents") is not None,
            (mask := argument(node, "mask")) and shape(mask)[2:],
        )
        for node in body(program.graph)
        if node.target in ATTENTION_OPS
    }


def ones():
    return torch.ones(N, N, dtype=torch.bool)


def blocked():
    return torch.full((N, N), -math.inf)


CAUSAL, DENSE = (None, 0, False, None), (None, None, False, (N, N))
MASKS = {
    "causal": (lambda q, k, ids: q >= k, CAUSAL),
    "not ahead": (lambda q, k, ids: ~(k > q), CAUSAL),
    "strict": (lambda q, k, ids: k < q, (None, -1, False, None)),
    "open": (lambda q, k, ids: q + k >= 0, (None, None, False, None)),
    "window": (lambda q, k, ids: (q >= k) & (q - k < 3), (2, 0, False, None)),
    "neither side": (lambda q, k, ids: ~((k > q + 1) | (k <= q - 3)), (2, 1, False, None)),
    "near": (lambda q, k, ids: (q - k).abs() <= 2, (2, 2, False, None)),
    "far": (lambda q, k, ids: (q - k).abs() > 2, DENSE),
    "either": (lambda q, k, ids: (q >= k) | (k < 2), DENSE),
    "steep": (lambda q, k, ids: q + q >= k, DENSE),
    "tril": (lambda q, k, ids: ones().tril().triu(-3), (3, 0, False, None)),
    "not triu": (lambda q, k, ids: ~ones().triu(1), CAUSAL),
    "not tril": (lambda q, k, ids: ~ones().tril(), (-1, None, False, None)),
    "transposed": (lambda q, k, ids: ones().triu(-1).T, (None, 1, False, None)),
    "triu of -inf": (lambda q, k, ids: blocked().triu(1), CAUSAL),
    "filled": (
        lambda q, k, ids: torch.zeros(N, N).masked_fill(torch.ones(N, N).tril() == 0, -math.inf),
        CAUSAL,
    ),
    "finite": (lambda q, k, ids: torch.zeros(N, N).masked_fill(k > q, -2.0), DENSE),
    "bias and causal": (lambda q, k, ids: k * 0.5 + blocked().triu(1), (None, 0, False, (1, N))),
    "one key": (lambda q, k, ids: k == 0, (None, None, False, (1, N))),
    "padding": (lambda q, k, ids: (q >= k) & ids.bool()[:, None, None], (None, 0, False, (1, N))),
    "documents": (
        lambda q, k, ids: (ids[:, :, None] == ids[:, None])[:, None] & (q >= k),
        (None, 0, True, None),
    ),
    "other documents": (lambda q, k, ids: (ids[:, :, None] != ids[:, None])[:, None], DENSE),
    "positions of their own": (lambda q, k, ids: (ids[:, :, None] >= ids[:, None])[:, None], DENSE),
    "shuffled": (lambda q, k, ids: ids[0][(q * 3) % N] == ids[0][k], (None, None, True, None)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_becomes_its_structure(name):
    make_mask, expected = MASKS[name]
    torch.manual_seed(0)
    model, example = Masked(make_mask), {"x": torch.randn(3, N, 2, 8), "ids": torch.randint(3, (3, N))}
    assert structures(simulated.assert_parity(model, "mesh dp=1", example).programs[0]) == {expected}
    simulated.assert_parity(model, CP, example)


def mistral(window):
    def builder(batch, seq, dropout, config):
        llama, example, _ = build("llama", batch=batch, seq=seq, num_hidden_layers=1)
        sizes = llama.config.to_diff_dict() | {"sliding_window": window, "use_cache": False}
        return pretrained_class("MistralForCausalLM", sizes), example, None

    return build(builder, batch=3, seq=11)


LENGTHS = torch.tensor([[11], [4], [7]])
EXTRAS = {
    "nothing": ({}, False, None),
    "right padding": ({"attention_mask": (torch.arange(11) < LENGTHS).long()}, False, (1, 11)),
    "left padding": ({"attention_mask": (torch.arange(11) < LENGTHS).long().flip(1)}, False, (1, 11)),
    "packed": ({"position_ids": torch.arange(11) % LENGTHS}, True, None),
}


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("name", EXTRAS)
def test_transformers_masks_are_never_dense(name, window):
    (model, example, _), (extra, documents, mask) = mistral(window), EXTRAS[name]
    spec = "mesh dp=2\ninput ** (dp, _)\nmicrobatches 2" if window else CP
    program = simulated.assert_parity(model, spec, example | extra).programs[0]
    assert structures(program) == {(window and window - 1, 0, documents, mask)}
    assert not any(
        kind and kind.shape[-2:] == (11, 11) for it in body(program.graph) for kind in result_types(it)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["position_ids", "attention_mask"])
def test_moving_boundaries_and_lengths_compiles_nothing(name):
    def batch(seq, lengths):
        positions, lengths = torch.arange(seq), torch.tensor(lengths)[:, None]
        extra = positions % lengths if name == "position_ids" else (positions >= seq - lengths).long()
        return text(3, seq) | {name: extra}

    varying = Varying(mistral(3)[0], CP).seen(batch(11, [11, 4, 7]))
    for seq, lengths in ((13, [2, 13, 5]), (13, [13, 13, 13]), (18, [1, 9, 17])):
        run = varying.check(batch(seq, lengths))
    assert len(varying.steps) == 1
    assert {it[2] for it in structures(run.programs[0])} == {name == "position_ids"}
    masks = [argument(it, "mask") for it in body(run.programs[0].graph) if it.target in ATTENTION_OPS]
    assert all(mask is None or shape(mask)[2] == 1 for mask in masks)


def test_a_compile_at_128k_tokens_makes_no_mask():
    model, example, _ = build("llama", batch=1, seq=2**17, use_cache=False, num_hidden_layers=1)
    compiler, compiled = simulated.compile_call(model, "mesh dp=1", example)
    assert structures(compiler.program(compiled, 0)) == {CAUSAL}
