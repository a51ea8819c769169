import json
import subprocess
import sys

import pytest

from shardfx.cli import main

MODEL = """
import torch

def net():
    print("building")
    return torch.nn.Linear(4, 3), (torch.ones(6, 4),), lambda model, x: model(x).square().mean()

def bare():
    return torch.nn.Linear(4, 3)

def broken():
    return 1 / 0
"""
WRONG_RULE = """
import shardfx, torch

@torch.library.custom_op("test_cli::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)

running_total.register_fake(torch.empty_like)
shardfx.register_rule(torch.ops.test_cli.running_total.default, "m n -> m n")

def loss(model, x):
    return (model(x) * running_total(model(x).detach())).sum()

def net():
    return torch.nn.Linear(4, 3), (torch.ones(6, 4),), loss
"""
LLAMA = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "dp.shard").write_text("MESH dp = 2\ninput ** (dp, ...)")
    (tmp_path / "star.shard").write_text("mesh dp=*\ninput ** (dp, ...)")
    (tmp_path / "bad.shard").write_text("mesh dp=2\nfsdp pd\nbukcet off")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1, "vocab_size": 11}))
    return lambda command: (main(command.split()), *capsys.readouterr())


def test_check_prints_the_canonical_spec_without_importing_torch(run):
    command = [sys.executable, "-X", "importtime", "-m", "shardfx", "check", "dp.shard"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout == "mesh dp=2\ninput ** (dp, ...)\n"
    assert "lark" in done.stderr
    assert "| torch" not in done.stderr.replace("  ", "")


def test_check_reports_every_faulty_line(run):
    status, _, errors = run("check bad.shard")
    assert status == 2
    assert "bad.shard:2:6" in errors
    assert "bad.shard:3:1" in errors


def test_plan_prints_only_json_when_asked(run):
    status, output, _ = run("plan model.py:net star.shard --json --world-size 3 --tflops 7")
    data = json.loads(output)
    assert (status, data["mesh"], data["estimate"]["hardware"]["tflops"]) == (0, {"dp": 3}, 7)


def test_a_hugging_face_model_is_built_from_its_config(run):
    status, output, _ = run("plan hf:. dp.shard --batch 4 --seq 5 --dtype bfloat16 --device cpu")
    assert status == 0
    assert (
        "all_reduce over dp" in output and "For cpu and the eager backend: parameters in bfloat16" in output
    )
    assert run("verify hf:. dp.shard --batch 4 --seq 5")[0] == 0


def test_verify_exits_1_when_the_numbers_differ(run, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_RULE)
    assert run("verify model.py:net dp.shard")[0] == 0
    assert run("verify wrong.py:net dp.shard")[0] == 1


def test_without_graphviz_only_dot_files_are_written(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for command in ("graph", "timeline"):
        assert run(f"{command} model.py:net dp.shard -o out/{command}.dot")[0] == 0
        assert "graph {" in (tmp_path / "out" / f"{command}.dot").read_text()
    status, _, errors = run("graph model.py:net dp.shard -o out.svg")
    assert status == 2
    assert "apt install graphviz" in errors


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("check missing.shard", "cannot read this spec"),
        ("check dp.shard --world-size 3", "the world size is 3"),
        ("plan model.py:net star.shard", "--world-size"),
        ("plan model.py dp.shard", "FILE.py:FUNCTION"),
        ("plan missing.py:net dp.shard", "no file missing.py"),
        ("plan model.py:nett dp.shard", "Did you mean net?"),
        ("plan model.py:bare dp.shard", "must return (model, example)"),
        ("plan model.py:broken dp.shard", "model.py:12: return 1 / 0"),
        ("plan model.py:net dp.shard --batch 2", "for hf: models"),
        ("plan model.py:net dp.shard --tflops 0", "positive"),
        ("plan hf:. dp.shard", "needs --batch"),
        ("plan hf:. dp.shard --batch 2", "needs --seq"),
        ("plan hf:. dp.shard --batch 2000000000 --seq 2000000000", "Pass a smaller --batch"),
        ("verify hf:. dp.shard --batch 2000000000 --seq 512", "Pass a smaller --batch"),
        ("plan model.py:net dp.shard --tflops 1e-320", "from 1e-09"),
        ("plan hf:./missing dp.shard --batch 2", "there is no folder"),
        ("graph model.py:net dp.shard -o a.gif", ".svg"),
        ("graph model.py:net dp.shard -o a.dot --rank 2", "ranks 0 to 1"),
        ("graph model.py:net dp.shard -o a.dot --after lowr", "Did you mean lower?"),
        ("graph model.py:net dp.shard -o model.py/a.dot", "cannot write"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(run, command, says):
    status, output, errors = run(command)
    assert (status, output) == (2, "")
    assert says in errors


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (" " * 70_000, "more than 65,536 bytes"),
        ("[" * 60_000, "recursion"),
        ("[1]", "one JSON object"),
        ('{"tflop": 1}', "'tflop' is not one of tflops"),
        ('{"tflops": 1' + "0" * 400 + "}", "tflops must be a positive number"),
        ('{"tflops": true}', "tflops must be a positive number"),
    ],
    ids=["huge", "nested", "list", "unknown", "overflowing", "bool"],
)
def test_a_bad_hardware_file_gets_a_short_message(run, tmp_path, capsys, text, says):
    (tmp_path / "hardware.json").write_text(text)
    with pytest.raises(SystemExit):
        run("plan model.py:net dp.shard --hardware hardware.json")
    message = capsys.readouterr().err.splitlines()[-1]
    assert says in message and len(message) < 400


def test_each_step_is_announced_beside_the_output(run):
    _, output, errors = run("plan model.py:net dp.shard")
    assert "Tracing and partitioning...\n" in errors and "Tracing" not in output
