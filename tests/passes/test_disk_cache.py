"""Programs are kept without Inductor's kernels here, since each takes seconds to build."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._inductor import config

import shardfx
from shardfx.compiler.rules.table import RULES
from shardfx.compiler.torch_private import inductor_cache_file
from shardfx.passes import disk_cache, driver
from shardfx.passes.request import Backend
from tests.support import simulated
from tests.support.marks import slow_after
from tests.support.models import build

DP = "mesh dp=2\ninput ** (dp, ...)"
FUSED = Backend(fused=True)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Gets an item whenever the passes run to their end."""
    graphs = []
    monkeypatch.delenv("SHARDFX_VERIFY", raising=False)
    monkeypatch.setattr(driver, "fuse", lambda graph, *rest: graphs.append(graph))
    monkeypatch.setattr(disk_cache, "inductor_cache_file", lambda digest, device: tmp_path / digest)
    return graphs


class Scaled(nn.Module):
    def __init__(self, scale=2.0, function=torch.tanh):
        super().__init__()
        self.linear, self.scale, self.function = nn.Linear(3, 3), scale, function

    def forward(self, x):
        return (self.function(self.linear(x)) * self.scale).sum()


def compile_scaled(model=None, spec=DP, rank=0, rows=4, **options):
    compiler = simulated.compiler_for(model or Scaled(), spec, **{"backend": FUSED} | options)
    return compiler.compile_rank(compiler.trace(compiler.bind("train", (torch.ones(rows, 3),), {})), rank)


SPECS = [
    "mesh pp=2\npipeline pp\nmicrobatches 2",
    f"{DP}\nfsdp dp\nrecompute model.layers.*\noffload params **",
    "mesh cp=2\ninput ** (_, cp)",
]


@pytest.mark.parametrize("spec", slow_after(1, SPECS))
def test_loaded_programs_give_the_gradients_of_one_process(compiles, spec):
    model, example, loss = build("llama", use_cache=False, num_hidden_layers=2)
    for _ in range(2):
        programs = []
        for rank in range(2):
            compiler = simulated.compiler_for(model, spec, loss=loss, backend=FUSED)
            call = compiler.bind("train", (), example)
            request, compiled = compiler.compile_rank(compiler.trace(call), rank)
            programs.append(compiled.program)
    assert len(compiles) == 2
    assert request.storage == compiler.storage == programs[0].storage
    run = simulated.execute(compiler.compile(request), programs, model, call, None, {})
    (loss(model, **example) if loss else model(**example).loss).backward()
    torch.testing.assert_close(run.grads, {name: weight.grad for name, weight in model.named_parameters()})


def test_whatever_the_passes_are_told_is_part_of_the_key(compiles, monkeypatch):
    transposed, frozen = Scaled(), Scaled()
    transposed.linear.weight = nn.Parameter(torch.ones(3, 3).t())
    frozen.linear.bias.requires_grad_(False)
    models = [Scaled(), Scaled(3.0), Scaled(2), Scaled(function=torch.sin), transposed, frozen]
    others = [{"spec": f"{DP}\nfsdp dp"}, {"rank": 1}, {"rows": 6}, {"backend": Backend(True, True)}]
    variants = [{"model": model} for model in models] + others
    for variant in variants * 2:
        compile_scaled(**variant)
    assert len(compiles) == len(variants)

    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, None)  # to be restored
    shardfx.register_rule(torch.ops.aten.tanh.default, "_ _ -> _ _")
    compile_scaled()
    monkeypatch.setattr(disk_cache, "_source_digest", lambda: "another release")
    compile_scaled()
    assert len(compiles) == len(variants) + 2


@torch.library.custom_op("disk_cache_test::ones", mutates_args=())
def ones(size: int) -> torch.Tensor:
    return torch.ones(size)


ones.register_fake(lambda size: torch.empty(size))


@pytest.mark.filterwarnings("ignore::shardfx.ShardfxWarning")
def test_custom_ops_dumps_and_the_verifier_get_the_passes_each_time(compiles, tmp_path):
    compile_scaled(Scaled(function=lambda x: x + ones(3)))
    compile_scaled(verified=True)
    compile_scaled(dump=tmp_path / "dumps")
    assert len(compiles) == 3 and os.listdir(tmp_path) == ["dumps"]


def test_a_loaded_program_repeats_its_warnings(compiles):
    for _ in range(2):
        with pytest.warns(shardfx.ShardfxWarning, match="axis tp repeats the same compute"):
            compile_scaled(spec="mesh tp=2")
    assert len(compiles) == 1


def test_a_damaged_file_is_replaced_and_an_unwritable_folder_is_no_error(compiles, tmp_path, monkeypatch):
    compile_scaled()
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    compile_scaled()
    assert len(compiles) == 2 and pickle.loads(file.read_bytes()).program.code
    monkeypatch.setattr(disk_cache, "inductor_cache_file", lambda digest, device: file / digest)
    assert compile_scaled()[1].program.code


@pytest.mark.slow
def test_inductors_settings_count_and_can_turn_the_cache_off():
    usual = inductor_cache_file("digest", simulated.CPU)
    assert usual == inductor_cache_file("digest", simulated.CPU)
    with config.patch(emulate_precision_casts=True):
        assert inductor_cache_file("digest", simulated.CPU) not in (usual, None)
    with config.patch(fx_graph_cache=False):
        assert inductor_cache_file("digest", simulated.CPU) is None


TRAIN = """
import logging, shardfx, torch
from tests.passes.test_disk_cache import Scaled
logging.basicConfig()
logging.getLogger("shardfx.passes").setLevel("DEBUG")
torch.manual_seed(0)
model, x = Scaled(), torch.randn(4, 3)
expected = torch.autograd.grad(model(x), model.linear.weight)[0]
sharded = shardfx.compile(model, "mesh dp=1", backend="inductor", device="cpu")
sharded.forward_backward(x)
torch.testing.assert_close(model.linear.weight.grad.full_tensor(), expected)
"""


@pytest.mark.weekly
def test_a_second_process_trains_without_running_the_passes():
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "SHARDFX_VERIFY": ""}
        command = [sys.executable, "-c", TRAIN]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
    assert "in place of running the passes" in done.stderr and "propagate took" not in done.stderr
