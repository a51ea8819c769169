"""Offloading and budgets, held to torch's real streams and allocator."""

import gc
from unittest import mock

import pytest
import torch

import shardfx
from shardfx.runtime.execute.executor import Executor
from tests.cuda import large
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of
from tests.support.models import build

FSDP = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\nprecision compute=bf16 params=bf16\n"
OFFLOAD = FSDP + "offload params layers.{1..3}\noffload activations layers.*"


def test_a_steady_step_copies_beside_its_compute_and_waits_only_at_its_end():
    model, batch, _ = build("mlp", batch=4, depth=4)
    with one_rank_of(2):
        sharded = shardfx.compile(model, OFFLOAD, example=batch)
        optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
        for _ in range(3):
            with logged() as calls:
                sharded.forward_backward(**batch)
            sharded.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        planned_bytes = sharded.plan.copied_bytes()
        assert model.layers[1](torch.ones(2, 10, device="cuda")).is_cuda, "eager code uploads the weights"
    for name, parameter in model.named_parameters():
        is_offloaded = name.startswith(("layers.1", "layers.2", "layers.3"))
        assert (
            parameter.to_local().is_pinned() == optimizer.state[parameter]["exp_avg"].is_cpu == is_offloaded
        )
    (compute,) = {call.stream for call in calls.of("kernel", "gemm")}
    copies = [call for call in calls.of("copy", "pinned") if call.stream != compute]
    assert sum(call.nbytes for call in copies) == planned_bytes > 0
    assert len({call.stream for call in copies}) == 2 and not calls.of("copy", "pageable")
    assert [call.name for call in calls.of("sync")] == ["event"] * 2
    assert all(call.kind == "sync" for call in calls[-2:])
    # Each copy comes after the compute before it, and the compute that follows can wait for it.
    for stream in {call.stream for call in copies}:
        own = [call for call in calls if call.stream == stream]
        order = "".join({"wait": "w", "record": "r"}.get(call.name, "c") for call in own)
        assert set(order.replace("c", "").split("wr")) == {""} and "rc" not in order
        awaited = {call.on for call in calls.of("event", "wait") if call.stream == compute}
        assert awaited.issuperset(call.on for call in own if call.name == "record")


def test_a_ddp_script_can_offload():
    model, batch, _ = build("mlp", batch=4, depth=4)
    spec, scaler = OFFLOAD.replace("fsdp dp\n", ""), torch.amp.GradScaler()
    with one_rank_of(2):
        sharded = shardfx.compile(model, spec, local_inputs=True, autograd=True)
        optimizer = torch.optim.AdamW(sharded.parameters())
        with sharded.no_sync():
            scaler.scale(sharded(**batch)).backward()
        scaler.scale(sharded(**batch)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(sharded.parameters(), 1.0)
        scaler.step(optimizer)
    assert {(it.is_cpu, it.grad.is_cpu) for it in model.parameters()} == {(True, True), (False, False)}


def test_a_forward_leaves_its_copies_to_backward_or_to_a_write_of_their_source():
    model, batch, _ = build("mlp", batch=4, depth=4)
    with one_rank_of(2):
        sharded = shardfx.compile(model, OFFLOAD, local_inputs=True, autograd=True)
        for _ in range(3):
            with logged() as forward:
                loss = sharded(**batch)
            with logged() as backward:
                loss.backward()
            sharded.zero_grad()
        assert forward.of("copy", "pinned") and not forward.of("sync")
        assert [call.name for call in backward.of("sync")] == ["event"] * 2
        weight = model.layers[1].up.weight.detach()
        for write in (weight.zero_, lambda: torch._foreach_mul_([weight], 2), weight.to_local):
            sharded(**batch)
            with logged() as calls:
                write()
            assert calls.of("sync", "event")


def test_writes_that_bypass_the_parameter_also_wait_for_a_forward_s_copies():
    model, batch, _ = build("mlp", batch=4, depth=4)
    with one_rank_of(2):
        spec = OFFLOAD.replace("fsdp dp\n", "")
        sharded = shardfx.compile(model, spec, local_inputs=True, autograd=True)
        weight = model.layers[1].up.weight
        optimizer = shardfx.distribute_optimizer(torch.optim.SGD, [weight])
        sharded(**batch).backward()
        for write in (weight.data[0].zero_, weight.data.numpy, optimizer.step):
            sharded(**batch)
            with logged() as calls:
                write()
            assert calls.of("sync", "event"), write.__name__


def test_an_error_in_forward_waits_for_the_copies_whose_memory_it_frees():
    model, batch, _ = build("mlp")
    with one_rank_of(1):
        sharded = shardfx.compile(model, "mesh dp=1\noffload params **", autograd=True)
        with (
            mock.patch.object(Executor, "_call", side_effect=MemoryError),
            logged() as calls,
            pytest.raises(MemoryError),
        ):
            sharded(**batch)
        assert calls.of("copy", "pinned") and calls.of("sync", "event")


def test_a_budget_leaves_the_peak_statistics_running(empty_cache):
    model, batch, _ = build("mlp")
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    with one_rank_of(2):
        shardfx.compile(model, FSDP + "memory 1GiB", example=batch)
    assert torch.cuda.max_memory_allocated() >= 2**31


@pytest.fixture
def empty_cache():
    """cuBLAS's workspace would keep a budget's segment for the tests that follow."""

    def release():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    release()
    yield
    release()


@pytest.mark.parametrize(
    ("name", "gib", "options"),
    [("Llama-3-8B", 11, {}), ("Qwen3-1.7B", 6.5, {}), ("Llama-3-8B", 24, {"autograd": True})],
)
def test_the_allocator_stays_within_a_budget_and_near_the_plan(name, gib, options, empty_cache):
    with one_rank_of(2):
        before = torch.cuda.memory_allocated()
        model, batch = large.on_meta(name, 3), large.text(2)
        figures = large.train_sharded(model, f"{FSDP}memory {gib}GiB", batch, **options)
    assert figures["choices"] and not figures["early waits"]
    assert figures["reserved"] <= gib * 2**30
    assert figures["allocated"] - before > 0.7 * gib * 2**30
    assert figures["planned"] == pytest.approx(figures["allocated"] - before, rel=0.05)


def test_exceeding_the_budget_warns_once(empty_cache):
    model, batch, _ = build("mlp")
    with one_rank_of(2):
        sharded = shardfx.compile(model, FSDP + "memory 1GiB", example=batch)
        with pytest.warns(shardfx.ShardfxWarning, match="more than the spec's memory of 1 GiB") as warned:
            for _ in range(2):
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
                sharded.forward_backward(**batch)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("statement", "options", "message"),
    [
        ("offload params **", {"cuda_graphs": True}, "CUDA graph cannot replay"),
        ("memory 100GiB", {}, "more than the 80 GiB that a rank has"),
        ("offload params **", {}, r"take \S+ TiB a rank.* of host memory"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_allocated(statement, options, message):
    model = torch.nn.Linear(2**22, 2**22, device="meta")
    with one_rank_of(2), pytest.raises(shardfx.SpecError, match=message):
        shardfx.compile(model, FSDP + statement, **options)
    assert model.weight.is_meta


class Reading(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.stack, self.scale = stack, torch.nn.Parameter(torch.ones(2))

    def forward(self, **batch):
        return self.stack(**batch) * self.scale.sum() / (1 + len(self.scale.nonzero()))


def test_an_eager_module_can_call_a_stack_that_offloads():
    stack, batch, _ = build("mlp", batch=4, depth=4)
    with one_rank_of(2), pytest.warns(shardfx.ShardfxWarning, match="runs eagerly"):
        spec = OFFLOAD.replace(" layers", " stack.layers")
        sharded = shardfx.compile(Reading(stack), spec, local_inputs=True, autograd=True)
        for _ in range(2):
            sharded(**batch).backward()
    assert sharded.plan.copied_bytes() > 0, "the stack's own program copies the weights"
    assert all(parameter.grad.device == parameter.device for parameter in sharded.parameters())
