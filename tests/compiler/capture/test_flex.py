"""`flex_attention` gives the numbers of attention with the same mask and scores."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from shardfx.compiler.ir.graph import body, op_name
from tests.support.simulated import run

SPEC = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam {q,k,v}.weight (tp, _)"
ROWS, LENGTH = 4, 8
AT = torch.arange(LENGTH)
CAUSAL = AT[:, None] >= AT
compiled_flex = torch.compile(flex_attention)


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(3, 16), nn.Linear(3, 8), nn.Linear(3, 8)
        self.slopes = nn.Parameter(torch.rand(4))

    def forward(self, x):
        return [it(x).unflatten(-1, (-1, 4)).transpose(1, 2) for it in (self.q, self.k, self.v)]


def documents(model, x, ids):
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (ids[b, q] == ids[b, k]), ROWS, None, LENGTH, LENGTH, device="cpu"
    )
    return compiled_flex(*model(x), block_mask=mask, enable_gqa=True).square().sum()


def biased(model, x, ids):
    out, aux = flex_attention(
        *model(x),
        score_mod=lambda score, b, h, q, k: score + model.slopes[h] * (q - k),
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    return out.square().sum() + aux.lse.sum()


def doubled(model, x, ids):
    def in_place(score, b, h, q, k):
        score *= 2
        return score

    return flex_attention(*model(x), score_mod=in_place, enable_gqa=True).square().sum()


BLOCKS = BlockMask.from_kv_blocks(
    torch.tensor([[[1, 2]]], dtype=torch.int32),
    torch.tensor([[[[0, 1], [0, 1]]]], dtype=torch.int32),
    BLOCK_SIZE=4,
)


def blocks(model, x, ids):
    return flex_attention(*model(x), block_mask=BLOCKS, enable_gqa=True).square().sum()


@pytest.mark.parametrize("loss", [documents, biased, doubled, blocks])
def test_flex_attention_is_split_like_any_attention(loss):
    model, x, ids = Attend(), torch.randn(ROWS, LENGTH, 3), torch.randint(2, (ROWS, LENGTH)).cumsum(1)
    ours = run(model, SPEC, {"x": x, "ids": ids}, loss)
    q, k, v = model(x)
    scores = q @ k.repeat_interleave(2, 1).mT / 2
    if loss is biased:
        scores = scores + model.slopes[:, None, None] * (AT[:, None] - AT)
    elif loss is doubled:
        scores = scores * 2
    else:
        visible = (
            AT[:, None] // 4 >= AT // 4
            if loss is blocks
            else CAUSAL & (ids[:, None, :, None] == ids[:, None, None])
        )
        scores = scores.masked_fill(~visible, -torch.inf)
    expected = (scores.softmax(-1) @ v.repeat_interleave(2, 1)).square().sum()
    expected = expected + scores.logsumexp(-1).sum() * (loss is biased)
    expected.backward()
    grads = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    torch.testing.assert_close((ours.result, ours.grads), (expected, grads), rtol=1e-4, atol=1e-4)
    nodes = body(ours.programs[0].graph)
    assert ("bmm" in map(op_name, nodes)) == (loss in (biased, doubled))
    if loss is documents:
        assert [node.args[3] for node in nodes if op_name(node) == "attention"] == [None]  # no dense mask
