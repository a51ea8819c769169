"""Offloading changes where values wait, and never what they are. On the CPU each copy is made at its wait."""

import random
from dataclasses import replace

import pytest
import torch

import shardfx
from shardfx.compiler.ir.program import Start
from shardfx.compiler.ir.verify import InvalidGraph, verify_copies
from tests.support.draws import DRAWS, draw
from tests.support.marks import slow_after
from tests.support.models import Mlp
from tests.support.simulated import assert_parity

DP = "mesh dp=2\ninput ** (dp, ...)\n"
FSDP, ONE = DP + "fsdp dp\n", "mesh dp=1\n"
PARAMS, ACTIVATIONS = "offload params **\n", "offload activations layers.*\n"
DEPTH, WIDTH, HIDDEN = 8, 256, 1024
LAYER_BYTES = 4 * (2 * WIDTH * HIDDEN + HIDDEN + 3 * WIDTH)


@pytest.mark.parametrize("seed", slow_after(8, range(1000, 1000 + DRAWS // 2)))
def test_a_drawn_model_with_drawn_offloading_matches_eager(seed):
    case, rng = draw(seed), random.Random(seed)
    last = len(case.model.layers) - 1
    params = rng.choice(["**", "**", "layers.*", f"{{head,layers.{{1..{last}}}}}", "**.weight"])
    activations = rng.choice(["**", "**", "layers.*", "layers.0"])
    spec = f"{case.spec}\noffload params {params}\noffload activations {activations}"
    spec += "\noverlap on" * ("overlap" not in spec and rng.random() < 0.2)
    print(spec, case.rows, case.model, sep="\n")
    run = assert_parity(case.model, spec, case.example, case.loss, case.mode, case.rows, tolerance=1e-7)
    assert any(map(copies, run.programs))


def copies(program, kind="", role=""):
    exchanges = (it.exchange for it in program.code if isinstance(it, Start) and it.exchange.is_copy)
    return [it for it in exchanges if kind in it.collective.kind and role in it.collective.role]


def plan_of(spec, length=8, **options):
    with torch.device("meta"):
        model, tokens = Mlp(width=WIDTH, hidden=HIDDEN, depth=DEPTH), torch.zeros(8, length, dtype=torch.long)
    return shardfx.plan(model, spec, example=(tokens, tokens + 0), **options)


@pytest.mark.parametrize(
    "spec",
    [ONE, DP, FSDP, ONE + "precision compute=bf16\n", ONE + "microbatches 2\n", FSDP + "microbatches 2\n"],
)
def test_only_a_few_layers_of_offloaded_state_are_on_the_device(spec):
    plan = plan_of(spec + "bucket 1MiB\n" + PARAMS)
    assert plan.needed_bytes() == plan.peak_bytes() < 7 * LAYER_BYTES < plan_of(spec).needed_bytes() / 2


def test_a_shard_goes_up_for_each_phase_and_its_gradient_comes_down_once():
    program = plan_of(FSDP + "offload params layers.{2..4}")._program(0)
    moved = [sum(it.copied_bytes for it in copies(program, kind)) for kind in ("upload", "download")]
    # Backward does not read the biases of the two matmuls.
    assert moved == [3 * (2 * LAYER_BYTES - 4 * (HIDDEN + WIDTH)) // 2, 3 * LAYER_BYTES // 2]


@pytest.mark.parametrize("spec", [ONE, FSDP, "mesh pp=2\nmicrobatches 4\npipeline pp schedule=gpipe\n"])
def test_offloaded_activations_leave_the_device_and_their_copies_are_hidden(spec):
    kept, offloaded = plan_of(spec, 1024), plan_of(spec + ACTIVATIONS, 1024)
    assert offloaded.peak_bytes() < 0.6 * kept.peak_bytes()
    # Views of one tensor are not copied apart.
    assert 0 < offloaded.copied_bytes() < 2 * kept._memory(0).activation_bytes
    fast, slow = (shardfx.Hardware(host_link_gb_per_s=rate) for rate in (400, 1))
    assert offloaded.step_seconds(fast) == pytest.approx(kept.step_seconds(fast), rel=0.01)
    assert offloaded.step_seconds(slow) > offloaded.copied_bytes() / 2e9 > 2 * kept.step_seconds(slow)


def test_modules_that_do_not_repeat_are_uploaded_one_by_one():
    model = torch.nn.Module()
    for name in "abcdefgh":
        model.add_module(name, torch.nn.Linear(256, 256, bias=False, device="meta"))

    def loss(model, x):
        return torch.nn.Sequential(*model.children())(x).sum()

    plan = shardfx.plan(model, ONE + PARAMS, example=(torch.zeros(1, 256),), loss=loss)
    assert plan.peak_bytes() < 5 * 4 * 256 * 256


def test_the_verifier_finds_a_read_of_host_memory_and_a_missing_wait():
    program = plan_of(ONE + PARAMS)._program(0)
    start, *rest = program.code
    with pytest.raises(InvalidGraph, match="not in flight"):
        verify_copies(replace(program, code=tuple(rest)))
    block = next(it for it in rest if not hasattr(it, "exchange"))
    with pytest.raises(InvalidGraph, match="operand of compute in the wrong memory"):
        verify_copies(replace(program, code=(replace(block, operands=start.operands), *program.code)))


def test_a_pattern_that_names_nothing_is_an_error():
    with pytest.raises(shardfx.SpecError, match=r"no parameter or module matches(.|\n)*layers\.0"):
        plan_of(ONE + "offload params layer.0")
