"""Small models on which other tools silently give other numbers than one process does."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.simulated import assert_parity, run

DATA = "mesh dp=2\ninput ** (dp, ...)"
COLUMNS = "mesh tp=2\nparam weight (tp, _)"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def classify(model, x, labels):
    return functional.cross_entropy(model(x), labels)


def squares(model, x):
    return model(x).square().mean()


@pytest.mark.parametrize("spec", [DATA, "mesh dp=1\nmicrobatches 2", COLUMNS])
@pytest.mark.parametrize("labels", [[1, -100, -100, -100, 0, 1, 2, 3], [-100] * 4 + [0, 1, 2, 3]])
def test_mean_is_over_the_whole_batchs_labels(spec, labels):
    assert_parity(nn.Linear(3, 5), spec, {"x": torch.randn(8, 3), "labels": torch.tensor(labels)}, classify)


def test_a_batch_with_no_label_at_all_is_nan_with_zero_gradients():
    ours = assert_parity(
        nn.Linear(3, 5), DATA, {"x": torch.randn(4, 3), "labels": torch.full((4,), -100)}, classify
    )
    assert ours.result.isnan()


@pytest.mark.parametrize("rows", [3, 1])
def test_short_batches(rows):
    example = {"x": torch.randn(rows, 3), "labels": torch.arange(rows)}
    assert_parity(nn.Linear(3, 5), DATA, example, classify)


LABELS, WEIGHTS = torch.tensor([4, 1, -100, 0, 1, 3, 2]), torch.tensor([0.2, 1.0, 3.0, 0.5, 2.0])
LOSSES = {
    "weights and smoothing": lambda y, t: functional.cross_entropy(y, LABELS, WEIGHTS, label_smoothing=0.2),
    "soft labels": lambda y, t: functional.cross_entropy(y, t),
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "bce": lambda y, t: functional.binary_cross_entropy(y.sigmoid(), t),
    "bce with logits": lambda y, t: functional.binary_cross_entropy_with_logits(y, t, pos_weight=WEIGHTS),
    "kl": lambda y, t: functional.kl_div(y.log_softmax(1), t, reduction="batchmean"),
    "cosine": lambda y, t: functional.cosine_similarity(y, t).mean(),
    "preference": lambda y, t: -functional.logsigmoid(y.log_softmax(1).gather(1, t.argmax(1, True))).mean(),
    "picked": lambda y, t: y[torch.arange(7), t.argmax(1)].sum(),
    "z loss": lambda y, t: y.logsumexp(1).square().mean(),
    "spread": lambda y, t: y.std(0).sum() + y.var() + y.norm() + y.max() + y.max(1).values.sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_with_rows_and_classes_split_gathers_no_scores(name):
    def loss(model, x, target):
        return LOSSES[name](model(x), target)

    spec = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam weight (tp, _)"
    example = {"x": torch.randn(7, 3), "target": torch.rand(7, 5)}
    ours = assert_parity(nn.Linear(3, 5), spec, example, loss, strict=True)
    assert {it.kind for it in ours.plan.collectives() if not it.params} == {"all_reduce"}


def test_accuracy_over_a_split_vocabulary_comes_back_as_aux():
    def loss(model, x, labels):
        scores = model(x)
        return functional.cross_entropy(scores, labels), {"right": (scores.argmax(1) == labels).sum()}

    ours = assert_parity(nn.Linear(3, 5), COLUMNS, {"x": torch.randn(7, 3), "labels": LABELS}, loss)
    assert {it.kind for it in ours.plan.collectives() if not it.params} == {"all_reduce"}


def test_contrastive_loss_sees_every_negative():
    def loss(towers, left, right):
        return functional.cross_entropy(towers[0](left) @ towers[1](right).T, torch.arange(4))

    towers = nn.ModuleList([nn.Linear(3, 5), nn.Linear(2, 5)])
    assert_parity(towers, DATA, {"left": torch.randn(4, 3), "right": torch.randn(4, 2)}, loss)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_uses_the_whole_batchs_statistics(training):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).train(training)
    x = torch.randn(5, 3) + torch.tensor([0, 0, 0, 9, 9])[:, None]
    assert_parity(model, DATA, {"x": x}, squares, strict=True)


def test_batch_norm_is_stable_far_from_zero():
    x = torch.randn(6, 3) + 3000
    assert_parity(nn.BatchNorm1d(3), DATA, {"input": x}, mode="forward", tolerance=1e-2)


class Heads(nn.Module):
    """Attention from one fused projection, with one norm that all heads share."""

    def __init__(self, heads, shared):
        super().__init__()
        self.sizes = [4 * heads, 4 * shared, 4 * shared]
        self.qkv, self.norm, self.out = nn.Linear(8, sum(self.sizes)), nn.RMSNorm(4), nn.Linear(4 * heads, 8)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (-1, 4)).transpose(1, 2) for part in self.qkv(x).split(self.sizes, 2))
        mixed = functional.scaled_dot_product_attention(self.norm(q), k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(("heads", "shared"), [(2, 2), (4, 1)])
def test_fused_projection_gives_each_rank_whole_heads(heads, shared):
    spec = "mesh tp=2\nparam qkv.weight (tp, _)\nparam out.weight (_, tp)"
    assert_parity(Heads(heads, shared), spec, {"x": torch.randn(3, 5, 8)}, squares, strict=True)


def test_constants_are_added_once_to_a_split_sum():
    model = nn.Linear(6, 3)
    nn.init.constant_(model.bias, 100)
    spec, example = "mesh tp=2\nparam weight (_, tp)", {"x": torch.randn(4, 6)}
    assert_parity(model, spec, example, squares)
    assert_parity(model, spec, example, lambda model, x: model.weight.sum() + 10)


def test_padding_index_is_a_row_of_the_whole_vocabulary():
    ours = assert_parity(nn.Embedding(8, 3, padding_idx=1), COLUMNS, {"x": torch.tensor([5, 1, 2])}, squares)
    assert ours.grads["weight"].any(1).nonzero().flatten().tolist() == [2, 5]


@pytest.mark.parametrize("token", [8, -1])
def test_a_token_outside_a_split_vocabulary_fails(token):
    with pytest.raises((IndexError, RuntimeError), match=r"out of"):
        run(nn.Embedding(8, 3), COLUMNS, {"x": torch.tensor([5, token])}, squares)


@pytest.mark.parametrize("spec", [DATA, COLUMNS])
def test_writes_through_slices_and_masks_are_kept(spec):
    def loss(model, x):
        y = model(x).clone()
        y[1:3] = 0
        y[:, -1] *= 2
        y[y > 0.5] = 0.25
        return y.square().sum()

    assert_parity(nn.Linear(3, 6), spec, {"x": torch.randn(5, 3)}, loss)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_dropout_draws_one_mask_on_every_mesh(ranks):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5))
    assert_parity(model, f"mesh tp={ranks}\nparam 0.weight (tp, _)", {"x": torch.randn(5, 3)}, squares)


@pytest.mark.parametrize("layout", ["(tp, _)", "(_, tp)", "((dp, tp), _)"])
def test_five_rows_under_fsdp_and_tensor_parallel_keep_their_order(layout):
    spec = f"mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\nparam weight {layout}"
    assert_parity(nn.Linear(3, 5), spec, {"x": torch.randn(7, 3), "labels": LABELS}, classify)


def test_a_transposed_activation_crosses_a_collective():
    def loss(model, x):
        return (model(x).T.cumsum(0) * torch.arange(4)).sum()

    assert_parity(nn.Linear(3, 6), COLUMNS, {"x": torch.randn(4, 3)}, loss)
