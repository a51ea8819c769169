"""Rows that a boolean mask picks."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support.simulated import assert_parity

DP = "mesh dp=2\ninput ** (dp, ...)\n"
LABELS = torch.tensor([[1, -1, 2], [3, 0, -1], [-1, -1, -1], [-1, -1, -1]])  # one rank gets no row


def model_and_batch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4)))
    return model, {"x": torch.randn(4, 3, 4), "labels": LABELS}


def written_back(head, hidden, x, labels):
    mixed = hidden.clone()
    mixed[labels[:, 0] > 1] = head(hidden[labels[:, 0] > 1]) * 2
    return mixed.square().mean()


def mask_changed_afterwards(head, hidden, x, labels):
    mask = labels >= 0
    rows = x[mask]
    mask.fill_(True)
    return head(rows).mean() + hidden.mean()


LOSSES = {
    "classes": lambda head, hidden, x, labels: nn.CrossEntropyLoss(torch.arange(1.0, 5), label_smoothing=0.1)(
        (logits := head(hidden)[labels >= 0].contiguous()).view(-1, logits.size(-1)),
        labels[labels >= 0].view(-1).to(logits.device),
    ),
    "a head on the picked rows": lambda head, hidden, x, labels: functional.cross_entropy(
        head(hidden[labels >= 0]), labels[labels >= 0], reduction="none"
    ).mean(),
    "soft labels": lambda head, hidden, x, labels: functional.cross_entropy(
        head(hidden)[labels >= 0], x.softmax(-1)[labels >= 0]
    ),
    "regression": lambda head, hidden, x, labels: functional.mse_loss(head(hidden)[x > 0], x[x > 0]),
    "arithmetic": lambda head, hidden, x, labels: ((head(hidden[labels >= 0]) - x[labels >= 0]) ** 2).sum(),
    "NaN in other rows": lambda head, hidden, x, labels: (head(hidden)[x > 0] * x.log()[x > 0]).mean(),
    "written back": written_back,
    "the mask changes afterwards": mask_changed_afterwards,
}


def loss_of(function):
    return lambda model, x, labels: function(model[1], model[0](x), x, labels)


@pytest.mark.parametrize("spec", [DP, DP + "microbatches 2"])
@pytest.mark.parametrize("name", LOSSES)
def test_each_rank_takes_its_own_rows(name, spec):
    model, batch = model_and_batch()
    done = assert_parity(model, spec, batch, loss_of(LOSSES[name]), strict=True)
    assert {it.kind for it in done.plan.collectives()} == {"all_reduce"}


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows.max(),
        lambda rows: rows.sum(0).sum(),
        lambda rows: rows.sum() / len(rows),
        lambda rows: rows.sum() / rows.shape[0],
        lambda rows: rows[0].sum(),
        lambda rows: rows.view(-1).sum(),
        lambda rows: torch.cat([rows, rows]).sum(),
        lambda rows: (rows * torch.ones(12, 4)).sum(),
        lambda rows: (torch.ones(12, 4) * rows).sum(),
        lambda rows: functional.softmax(rows, 0).sum(),
        lambda rows: (rows.sum(), rows),
        lambda rows: torch.ones(size=[rows.shape[0], 1]).sum(),
    ],
)
def test_what_needs_their_number_or_order_is_refused(use):
    model, batch = model_and_batch()
    with pytest.raises(shardfx.CompileError, match=r"(?s)test_masked_rows.py.*depends on the values"):
        shardfx.plan(model, DP, example=batch, loss=lambda model, x, labels: use(model(x)[labels >= 0]))


def test_rows_of_two_masks_that_differ_are_not_paired():
    model, batch = model_and_batch()

    def loss(model, x, labels):
        return functional.mse_loss(model(x)[labels == 1], x[labels == 2])

    sharded = shardfx.compile(model, "mesh dp=1", loss=loss)
    with pytest.raises(shardfx.RunError, match=r"test_masked_rows\.py"):
        sharded.forward_backward(**batch)
