import copy

import pytest
import torch
from torch import nn

from shardfx.compiler.errors import CompileError
from tests.support.models import build
from tests.support.simulated import assert_parity, run
from tests.support.specs import DP


@pytest.mark.parametrize(("rows", "count"), [(8, 3), (5, 2), (2, 5), (1, 4)])
@pytest.mark.parametrize("mesh", ["mesh dp=1", "mesh dp=2\nfsdp dp"])
def test_microbatches_equal_the_whole_batch(mesh, rows, count):
    model, example, _ = build("mlp", batch=rows, dropout=0.2)
    example["labels"][-1] = -100 if rows > 1 else example["labels"][-1]
    assert_parity(model, f"{mesh}\n{DP}microbatches {count}", example)


def test_a_term_of_the_weights_alone_counts_once():
    def loss(model, **batch):
        return model(**batch) + sum(parameter.square().sum() for parameter in model.parameters())

    model, example, _ = build("mlp", batch=6)
    assert_parity(model, f"mesh dp=2\n{DP}fsdp dp\nmicrobatches 3", example, loss)


def test_microbatches_do_the_same_work_in_less_memory():
    model, example, _ = build("mlp", batch=16, seq=32)
    whole, pieces = (run(model, f"mesh dp=1\nmicrobatches {count}", example).plan for count in (1, 8))
    assert pieces.flops() == whole.flops()
    assert pieces.peak_bytes() < whole.peak_bytes() / 3


def test_the_forward_call_joins_microbatches_in_the_batchs_order():
    model, example, _ = build("llama", batch=7, use_cache=False)
    assert_parity(model, f"mesh dp=2\n{DP}microbatches 3", example, mode="forward")


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


def squares(model, x):
    y = model(x)
    return y.square().mean(), {"y": y}


def similarities(model, x):
    y = model.first(x)
    return (y @ y.T).logsumexp(1).mean()


@pytest.mark.parametrize(
    ("loss", "culprit"),
    [(squares, r"batch_norm\S* in norm"), (similarities, "(mm|matmul) in the top module")],
)
def test_a_model_that_mixes_samples_is_refused_with_the_op_and_line(loss, culprit):
    message = rf"{culprit} \(.*test_microbatches.py:\d+\) mixes samples(?s:.*)exact=false"
    with pytest.raises(CompileError, match=message):
        run(Normed(), "mesh dp=1\nmicrobatches 2", {"x": torch.randn(8, 3)}, loss)


@pytest.mark.parametrize(
    "spec", ["mesh dp=1", f"mesh dp=2\n{DP}fsdp dp", f"mesh pp=2 dp=2\n{DP}pipeline pp schedule=zero_bubble"]
)
def test_inexact_microbatches_are_batches_of_their_own(spec):
    model, x = Normed(), torch.randn(11, 3)
    ours = run(model, spec + "\nmicrobatches 3 exact=false", {"x": x}, squares)
    model = copy.deepcopy(model)
    losses, extras = zip(*(squares(model, piece) for piece in x.tensor_split(3)), strict=True)
    loss = sum(losses) / 3
    loss.backward()
    torch.testing.assert_close(ours.result, (loss, {"y": torch.cat([extra["y"] for extra in extras])}))
    torch.testing.assert_close(ours.grads, {name: it.grad for name, it in model.named_parameters()})
    torch.testing.assert_close(ours.buffers, dict(model.named_buffers()))
