"""The CTC loss, whose lengths are values."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support.simulated import assert_parity, compile_call, run

SPEC = "mesh dp=2\ninput ** (dp, ...)"
BATCH = {
    "x": torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0)),
    "labels": torch.tensor([[1, 2, 2], [3, -1, 1], [-1, -1, -1], [4, 4, 4]]),
    # The last row is too short for its labels.
    "lengths": torch.tensor([6, 5, 2, 4]),
}


def ctc(targets, extra=0, **options):
    def loss(model, x, labels, lengths):
        scores, counts = model(x).log_softmax(-1).transpose(0, 1), (labels >= 0).sum(1)
        return functional.ctc_loss(
            scores, targets(labels), lengths, counts - extra, zero_infinity=True, **options
        ).sum()

    return loss


def selected(labels):
    return labels.masked_select(labels >= 0)


@pytest.mark.parametrize(("targets", "reduction"), [(selected, "mean"), (torch.abs, "none")])
def test_each_rank_computes_the_loss_of_its_own_rows(targets, reduction):
    done = assert_parity(nn.Linear(3, 5), SPEC, BATCH, ctc(targets, reduction=reduction), strict=True)
    assert {it.kind for it in done.plan.collectives()} == {"all_reduce"}


def test_targets_may_be_joined_in_one_row():
    assert_parity(
        nn.Linear(3, 5), SPEC, BATCH, ctc(lambda _: torch.tensor([1, 2, 2, 3, 1, 4, 4, 4]), reduction="sum")
    )


def test_counts_that_are_not_the_mask_s_are_an_error():
    with pytest.raises(shardfx.RunError, match="check failed"):
        run(nn.Linear(3, 5), SPEC, BATCH | {"labels": BATCH["labels"].abs()}, ctc(selected, extra=1))


def test_a_selection_that_goes_elsewhere_is_refused():
    with pytest.raises(shardfx.CompileError, match="shape that masked_select gives"):
        compile_call(nn.Linear(3, 5), SPEC, BATCH, ctc(lambda labels: selected(labels).abs()))
