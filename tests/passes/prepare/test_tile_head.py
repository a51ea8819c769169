"""A head and its loss run in tiles when the logits are large, with the same numbers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from shardfx.compiler.ir.graph import body, op_name
from shardfx.compiler.ops import head
from shardfx.passes.prepare import tile_head
from tests.support import families, simulated
from tests.support.models import padded_labels
from tests.support.varying import Varying

VOCABULARY = "param **.{lm_head,head}.weight (tp, _)"
SPECS = {
    "one": "mesh dp=1",
    "rows": "mesh dp=2 cp=2\ninput ** (dp, cp)\nfsdp dp\nmicrobatches 2",
    "vocabulary": f"mesh dp=2 tp=3\ninput ** (dp, _)\n{VOCABULARY}",
}


@pytest.fixture
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(tile_head, "HOST_LIMIT_BYTES", 0)
    monkeypatch.setattr(head, "HOST_TILE", 8)


def is_tiled(run):
    return any("head" in map(op_name, body(program.graph)) for program in run.programs)


class Classifier(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.embed, self.head = function, nn.Embedding(53, 6), nn.Linear(6, 53)

    def forward(self, ids, labels):
        return self.function(self.head(self.embed(ids)), labels)


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def with_a_hook(logits, labels):
    logits.register_hook(lambda grad: grad * 2)
    return entropy(logits, labels)


LOSSES = {
    "mean": (entropy, True),
    "each row": (lambda y, labels: entropy(y, labels, reduction="none").square().sum(), True),
    "shifted": (lambda y, labels: entropy(y[:, :-1], labels[:, 1:]), True),
    "capped": (lambda y, labels: entropy((y / 0.7).tanh() * 3, labels), True),
    "a class is ignored": (lambda y, labels: entropy(y * 2, labels.clamp(min=5), ignore_index=5), True),
    "smoothed": (lambda y, labels: entropy(y, labels, label_smoothing=0.1), False),
    "returned": (lambda y, labels: (entropy(y, labels), y), False),
    "another gradient": (with_a_hook, False),
}


def classifier(name):
    torch.manual_seed(0)
    return Classifier(LOSSES[name][0]), {"ids": torch.randint(53, (4, 7)), "labels": padded_labels(4, 7)}


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_tiled_if_it_can_be_and_keeps_its_numbers(tiny_tiles, name, spec):
    model, example = classifier(name)
    run = simulated.assert_parity(model, SPECS[spec], example, lambda model, ids, labels: model(ids, labels))
    assert is_tiled(run) == LOSSES[name][1]


@pytest.mark.parametrize(
    ("family", "spec", "mode"),
    [
        ("gemma", SPECS["vocabulary"], "train"),
        ("qwen3", "mesh pp=2\npipeline pp schedule=zero_bubble\nmicrobatches 2", "train"),
        ("lora", SPECS["one"] + "\nprecision compute=bf16", "train"),
        ("gpt2", SPECS["one"], "evaluate"),
    ],
)
def test_language_models_are_tiled(tiny_tiles, family, spec, mode):
    model, example, _ = families.build(family)
    assert is_tiled(
        simulated.assert_parity(model, spec, example, mode=mode, tolerance=0.1 if "bf16" in spec else 1e-4)
    )


def test_one_tiled_program_serves_other_lengths(tiny_tiles):
    model, example = classifier("shifted")
    varying = Varying(model, SPECS["vocabulary"]).seen(example)
    for seq in (9, 14):
        run = varying.check({"ids": torch.randint(53, (4, seq)), "labels": padded_labels(4, seq)})
    assert is_tiled(run) and len(varying.steps) == 1


def test_a_target_that_is_no_class_fails(tiny_tiles):
    model, example = classifier("mean")
    example["labels"][0, 0] = 53
    with pytest.raises((IndexError, RuntimeError), match="index"):
        simulated.run(model, SPECS["one"], example)


def test_memory_does_not_grow_with_rows_times_classes():
    with torch.device("meta"):
        model = Classifier(entropy)
        model.head = nn.Linear(6, 2**16)
        ids = torch.zeros(1, 2**14, dtype=torch.long)
    plan = shardfx.plan(model, SPECS["one"], example=(ids, ids))
    assert plan.peak_bytes() < 2**25
    assert plan.flops() == 4 * 2 * 6 * 2**30
