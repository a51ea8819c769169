import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from tests.support.models import Mlp, build

DATA = "input ** (dp, ...)\n"
TENSOR = "param **.up.weight (tp, _)\nparam **.up.bias (tp)\nparam **.down.weight (_, tp)\n"


def plan_of(spec, batch=8, **config):
    model, example, _ = build("mlp", batch=batch, **config)
    return shardfx.plan(model, spec, example=example)


def test_planning_needs_no_values_and_leaves_the_model_alone():
    with torch.device("meta"):
        model, tokens = Mlp(width=1024, hidden=4096), torch.zeros(512, 16, dtype=torch.long)
    before = list(model.parameters())
    plan = shardfx.plan(
        model, f"mesh dp=* tp=8\nfsdp dp\n{DATA}{TENSOR}", example=(tokens, tokens + 0), world_size=512
    )
    assert plan.flops(511) == plan.flops(0) > 0
    assert sum(rank["stands_for"] for rank in json.loads(plan.to_json())["ranks"]) == 512
    assert all(old is new and new.grad is None for old, new in zip(before, model.parameters(), strict=True))
    assert not dist.is_initialized()


def test_collectives_say_what_they_carry_and_why():
    plan = plan_of(f"mesh dp=2\n{DATA}fsdp dp\nbucket off")
    carrying = [it for it in plan.collectives() if it.params == ("layers.1.up.weight",)]
    assert [(it.kind, it.axes, it.phase, it.sent_bytes) for it in carrying] == [
        ("all_gather", ("dp",), "forward", 9 * 10 * 4),
        ("all_gather", ("dp",), "backward", 9 * 10 * 4),
        ("reduce_scatter", ("dp",), "backward", 9 * 10 * 4),
    ]
    assert all("layers.1.up" in it.cause and "models.py:" in it.cause for it in carrying)
    assert any(it.overlap_flops for it in plan.collectives())


def test_the_summary_groups_the_causes_of_repeated_blocks():
    text = str(plan_of(f"mesh tp=2\n{TENSOR}", depth=3))
    assert "all_reduce over tp" in text
    assert "in 3     " in next(
        line for line in text.splitlines() if "mm in layers.*.down (models.py:" in line
    )
    assert "An estimate, not a measurement" in text


def test_hardware_changes_the_estimates():
    plan, slow = plan_of(f"mesh dp=2\n{DATA}"), shardfx.Hardware(link_gb_per_s=1e-6, memory_gb=1e-6)
    fast_seconds, slow_seconds = (
        json.loads(plan.to_json(it))["estimate"]["step_seconds"] for it in (None, slow)
    )
    assert slow_seconds > 1 > fast_seconds
    assert "Fits" in str(plan)
    assert "Does not fit" in plan.summary(slow)


def test_ranks_with_uneven_shards_are_reported_apart():
    ranks = json.loads(plan_of(f"mesh dp=3\n{DATA}", batch=5).to_json())["ranks"]
    assert [(rank["rank"], rank["stands_for"]) for rank in ranks] == [(0, 2), (2, 1)]
    assert ranks[0]["flops"] == 2 * ranks[1]["flops"]


def test_the_summary_names_ops_that_fall_back():
    def loss(model, x):
        return torch.linalg.matrix_exp(model(x)).sum()

    with pytest.warns(shardfx.ShardfxWarning):
        plan = shardfx.plan(
            nn.Linear(4, 4), "mesh dp=2\ninput x (dp, _)", example=(torch.ones(4, 4),), loss=loss
        )
    assert "matrix_exp in the top module (test_plan.py:" in str(plan).split("no sharding rule")[1]


@pytest.mark.parametrize("microbatches", [2, 6])
def test_the_bubble_of_equal_stages_is_the_textbooks(microbatches):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(30)))
    spec = f"mesh pp=3\nmicrobatches {microbatches}\npipeline pp split=10,20"
    plan = shardfx.plan(
        model, spec, example=(torch.ones(6, 8),), loss=lambda model, x: model(x).square().sum()
    )
    only_matmuls = shardfx.Hardware(fp32_tflops=1e-9, latency_us=0)
    middle = json.loads(plan.to_json(only_matmuls))["ranks"][1]
    assert middle["estimate"]["bubble"] == pytest.approx(2 / (microbatches + 2), abs=0.01)


def test_bad_arguments_say_what_is_valid():
    plan = plan_of(f"mesh dp=2\n{DATA}")
    for rank in (-1, 2):
        with pytest.raises(ValueError, match="has ranks 0 to 1"):
            plan.collectives(rank)
    with pytest.raises(ValueError, match="Did you mean propagate"):
        plan.to_dot(after="propogate")
    with pytest.raises(shardfx.SpecError, match=r"nearest names are layers\.1\.up"):
        plan.to_dot(module="layers.1.upp")
    with pytest.raises(shardfx.CompileError, match=r"example=\(x,\)"):
        shardfx.plan(nn.Linear(2, 2), "mesh dp=1", example=torch.ones(2))


def test_the_summary_names_its_device_and_dtypes():
    def summary(**options):
        spec, loss = "mesh dp=1\nprecision compute=bf16", lambda it, x: it(x).sum()
        return str(shardfx.plan(nn.Linear(2, 2), spec, example=(torch.ones(3, 2),), loss=loss, **options))

    assert "For cuda and the eager backend: parameters in float32, compute in bfloat16" in summary()
    assert "For cpu and the eager backend:" in summary(device="cpu") and " GB" not in summary()
    with pytest.raises(ValueError, match="device 'tpu'"):
        summary(device="tpu")


@pytest.mark.parametrize(("device", "last_mib"), [("cpu", [8, 4, 2, 1, 1]), ("cuda", [8, 4, 2, 2])])
def test_buckets_of_gradients_shrink_towards_the_end_of_backward(device, last_mib):
    def layer():
        return nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh(), nn.Linear(512, 512, bias=False))

    with torch.device("meta"):
        model, example = nn.Sequential(*(layer() for _ in range(16))), (torch.zeros(4, 512),)
    plan = shardfx.plan(
        model, "mesh dp=2\ninput ** (dp, ...)", example=example, loss=lambda it, x: it(x).sum(), device=device
    )
    assert [it.sent_bytes >> 20 for it in plan.collectives() if it.params][2:] == last_mib


def test_a_cpu_pays_for_packing_the_operands_of_matmuls_and_the_pieces_of_gathers():
    model, example, _ = build("mlp", batch=4)

    def added_seconds(lines):
        plan = shardfx.plan(model, f"mesh dp=2\ninput ** (dp, ...)\n{lines}", example=example, device="cpu")
        with_it, without = (plan.seconds_by_cause(shardfx.Hardware(packing=it))["compute"] for it in (1, 0))
        return with_it - without

    assert added_seconds("fsdp dp") > added_seconds("") > 0


def test_a_warning_points_at_the_line_that_called_shardfx():
    with pytest.warns(shardfx.ShardfxWarning) as caught:
        plan_of("mesh dp=2")
    assert {it.filename for it in caught if it.category is shardfx.ShardfxWarning} == {__file__}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_module_is_refused_by_name():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.jit.script(torch.nn.GELU()))
    with pytest.raises(shardfx.CompileError, match="1 is a TorchScript module"):
        shardfx.plan(model, "mesh dp=1", example=(torch.ones(2, 3),), loss=lambda model, x: model(x).sum())
