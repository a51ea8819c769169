"""A head and its loss run in tiles when the logits are large, with the same numbers."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from shardfx.compiler.ir.graph import body, info
from shardfx.compiler.ir.program import FusedKernel
from shardfx.passes.prepare import tile_head
from shardfx.passes.rank import tile_logits
from shardfx.passes.request import Backend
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
    monkeypatch.setattr(tile_logits, "HOST_TILE", (0, 3))


def is_tiled(run):
    return any(info(node).tile > 1 for program in run.programs for node in body(program.graph))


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


def large_plan(spec, rows=2**15, function=entropy, **options):
    with torch.device("meta"):
        model = Classifier(function)
        model.head = nn.Linear(6, 2**16)
        ids = torch.zeros(4, rows // 4, dtype=torch.long)
    return shardfx.plan(model, spec, example=(ids, ids), **options)


def test_memory_does_not_grow_with_rows_times_classes():
    short, long = (large_plan(SPECS["one"], rows).peak_bytes() for rows in (2**14, 2**16))
    assert long - short < 2**25 and short > 4 * tile_logits.DEVICE_TILE[0], "a tile is counted, and only one"


@pytest.mark.parametrize(
    ("spec", "options", "matmuls"),
    [
        (SPECS["rows"].replace("microbatches 2", ""), {}, 3 / 4),
        (f"mesh tp=2\n{VOCABULARY}\nmicrobatches 2", {}, 3 / 2),
        ("mesh dp=2\ninput ** (dp, _)\nfsdp dp", {"per_rank": True}, 3),
        (SPECS["one"], {"autograd": True}, 4),
        (SPECS["one"], {"function": LOSSES["each row"][0]}, 4),
        ("mesh pp=1\npipeline pp schedule=gpipe\nmicrobatches 2", {}, 4),
    ],
)
def test_the_logits_are_computed_once_if_their_gradient_is_known_in_forward(spec, options, matmuls):
    assert large_plan(spec, **options).flops() == matmuls * 2 * 6 * 2**31


def test_tiles_need_no_fourth_matmul_where_ranks_count_their_labels_together(tiny_tiles):
    model, example = classifier("mean")
    spec, rows = f"mesh dp=2 tp=2\ninput ** (dp, _)\n{VOCABULARY}\noverlap on", dict.fromkeys(example, (2, 2))
    model.embed = nn.Sequential(model.embed, nn.Linear(6, 6))
    run = simulated.assert_parity(model, spec + "\nparam embed.1.weight (_, tp)", example, rows=rows)
    assert is_tiled(run) and run.plan.flops() == 3 * 2 * 14 * 6 * (27 + 3)


def test_many_tiles_add_up_a_16_bit_gradient_in_float32(tiny_tiles):
    model, _ = classifier("mean")
    ids = torch.zeros(64, 64, dtype=torch.long)  # so that all tiles have the same term
    spec = SPECS["one"] + "\nprecision compute=bf16"
    ours, few = (simulated.run(model, spec, {"ids": it, "labels": it}) for it in (ids, ids[:1, :1]))
    torch.testing.assert_close(ours.grads["head.weight"], few.grads["head.weight"], rtol=0.015, atol=0)


@pytest.mark.slow
def test_inductor_compiles_equal_tiles_once(tiny_tiles):
    model, _ = classifier("capped")
    example = {"ids": torch.randint(53, (4, 4)), "labels": padded_labels(4, 4)}
    (program,) = simulated.assert_parity(model, SPECS["one"], example, backend=Backend(fused=True)).programs
    kernels = [
        it.target for it in body(program.graph) if info(it).tile and isinstance(it.target, FusedKernel)
    ]
    assert len(kernels) == 4 and len(set(kernels[1:])) == 1
