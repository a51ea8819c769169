"""The sweep's own checks, and a seeded sample of its models."""

import itertools
import json
import random
import sys

import pytest
import torch
from torch import nn

from benchmarks.sweep import __main__ as command
from benchmarks.sweep.judge import SPECS, Subject, judge
from benchmarks.sweep.suites import builders

NOT_PASSED = {
    "language/fsmt": ("refused", "changes the input input_ids in place"),
    "language/longformer": ("one microbatch", "as_strided"),
    "vision/textnet": ("one microbatch", "batch_norm"),
}


def traced_in_float32(x):
    return torch.compiler.is_compiling() and x.dtype == torch.float32


def subject(between):
    def loss(model, x):
        return model[1](between(model[0](x))).square().mean()

    return lambda: Subject(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), {"x": torch.randn(4, 4)}, loss)


@pytest.mark.parametrize(
    ("between", "status"),
    [
        (torch.tanh, "passed"),
        (torch.linalg.matrix_exp, "not split"),
        (lambda x: x[x.sum(1).nonzero()[:, 0]], "refused"),
        (lambda x: x * (1 + torch.compiler.is_compiling()), "wrong"),
        (lambda x: x * (1 + traced_in_float32(x)), "wrong"),
        (lambda x: x + (x - x.detach()) * traced_in_float32(x), "float64 only"),
        (lambda x: x[:, :2], "not built"),
    ],
)
def test_each_outcome_is_told_apart(between, status):
    assert judge(subject(between), {"dp": SPECS["apart"]["dp"]})[0] == status


def test_a_model_that_runs_only_without_microbatches_does_not_pass():
    status, why = judge(subject(lambda x: x - x.mean(0)), {"pipeline": SPECS["apart"]["pipeline"]})
    assert status == "one microbatch" and "exact=false" in why


def test_a_spec_under_which_ranks_repeat_the_work_does_not_pass():
    assert "2.00 times the FLOPs" in judge(subject(torch.tanh), {"idle": "mesh dp=2"})[1]


def test_a_run_goes_on_from_its_file(tmp_path, monkeypatch, capsys):
    results = tmp_path / "results.jsonl"
    results.write_text(json.dumps({"model": "audio/old", "status": "wrong", "why": ""}) + "\n")
    monkeypatch.setattr(command, "builders", lambda _: {"audio/old": None, "audio/new": subject(torch.tanh)})
    monkeypatch.setattr(command.gc, "set_threshold", lambda _: None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "argv", ["sweep", "--suites", "audio", "--results", str(results)])
    assert command.main() == 1
    assert capsys.readouterr().out.split()[-10:] == ["audio", "1", "0", "0", "0", "0", "1", "0", "0", "0"]


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "count"), [("language", 5), ("vision", 1), ("audio", 1)])
@pytest.mark.weekly_except("language-5")
def test_a_seeded_sample_passes(suite, count):
    models = builders(suite)
    judged = (
        (it, judge(models[it], SPECS["apart"])) for it in random.Random(1).sample(sorted(models), len(models))
    )
    # Some need a library that is not installed.
    outcomes = dict(itertools.islice((it for it in judged if it[1][0] != "not built"), count))
    assert len(outcomes) == count
    for name, (status, why) in outcomes.items():
        expected, reason = NOT_PASSED.get(name, ("passed", ""))
        assert status == expected and reason in why, f"{name}: {why}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["language/jetmoe", "language/m2m_100", "language/xlm", "language/longformer", "audio/wav2vec2"]
)
@pytest.mark.weekly_except("language/jetmoe", "language/xlm", "language/longformer", "audio/wav2vec2")
def test_models_that_read_values_are_right(name):
    status, why = judge(builders(name.partition("/")[0])[name], SPECS["together"])
    expected, reason = NOT_PASSED.get(name, ("passed", ""))
    assert status == expected and reason in why, why


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("olmoe", "passed"), ("gemma", "no experts")])
def test_the_specs_for_experts_are_for_models_that_have_them(name, status):
    assert judge(builders("language")[f"language/{name}"], SPECS["experts"]) == (status, "")
