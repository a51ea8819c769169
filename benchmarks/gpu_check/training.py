"""Training steps beside plain PyTorch: layouts, masks, experts, dropout, checkpoints and a loss curve."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardfx
from benchmarks.gpu_check.check import Check, Run, Setup
from benchmarks.gpu_check.model import MASKS, Decoder, Experts, batch, criterion, loss
from benchmarks.gpu_check.one_rank import collectives_kept
from shardfx.compiler.ir.checksums import checksum

DP = "mesh dp=*\ninput ** (dp, ...)\n"
FSDP, BF16 = DP + "fsdp dp\n", "precision compute=bf16\n"
_TP = "param **.up.weight (tp, _)\nparam **.down.weight (_, tp)\n"
TWO_AXES = f"mesh dp=* tp=2\ninput ** (dp, ...)\n{_TP}fsdp dp\n"
_LAYOUTS = {
    "dp": DP,
    "fsdp": FSDP,
    "tp": "mesh tp=*\n" + _TP,
    "zero_bubble": "mesh pp=*\nmicrobatches 4\npipeline pp schedule=zero_bubble\n",
}
_OFFLOAD = "microbatches 2\noffload params **\noffload activations **\n"
_CP = "mesh cp=*\ninput ** (_, cp)\n"
_EP = "mesh ep=*\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\n"


def compile_model(run: Run, model: nn.Module, spec: str, **options: Any) -> shardfx.ShardedModel:
    options |= {} if options.get("autograd") else {"loss": loss}
    example = batch(0) if "pipeline" in spec else None
    return shardfx.compile(model, spec, example=example, device=run.device, **options)


@contextlib.contextmanager
def _no_waiting(sharded: shardfx.ShardedModel, checked: bool = True) -> Iterator[None]:
    """Make torch raise where the host waits for the device. Ranks that share a GPU always wait."""
    if not (checked and sharded._world.on_nccl):
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _plain_step(run: Run, model: nn.Module, spec: str, step: int) -> Tensor:
    """The reference uses no fused attention kernel, so it cannot share a fault of one."""
    with torch.autocast(run.device.type, torch.bfloat16, enabled=BF16 in spec), sdpa_kernel(SDPBackend.MATH):
        value = loss(model, *batch(step, run.device))
    value.backward()
    return value.detach()


def parity(
    run: Run, spec: str, mask: str = "causal", routed: bool = False, host_inputs: bool = False, **options: Any
) -> None:
    """Expect the loss and every gradient of plain PyTorch, for four steps: a CUDA graph replays the third."""
    reference = Decoder(mask, routed=routed).to(run.device)
    with collectives_kept() if spec.startswith(DP) else contextlib.nullcontext():
        sharded = compile_model(run, copy.deepcopy(reference), spec, **options)
        for module in reference.modules():
            if isinstance(module, Experts):
                module.grouped = False
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (reference, sharded)]
        for step in range(4):
            inputs = batch(step, "cpu" if host_inputs else run.device)
            if options.get("autograd"):
                value = criterion(sharded(*inputs), inputs[0])
                value.backward()
            else:
                with _no_waiting(sharded, checked=step > 1 and not routed and _OFFLOAD not in spec):
                    value = sharded.forward_backward(*inputs)
            expected = {"loss": _plain_step(run, reference, spec, step)}
            expected |= {name: parameter.grad for name, parameter in reference.named_parameters()}
            actual = {"loss": value, **sharded.full_grads()}
            run.expect_close(f"step {step}", actual, expected, 3e-2 if BF16 in spec else 1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    _expect_equal_copies(run, sharded)


def eager_modules(run: Run) -> None:
    """All data shards have the same batch, so DDP's gradients are one process's."""
    parity(run, FSDP + "eager blocks.0\n", autograd=True, per_rank=True)


def _expect_equal_copies(run: Run, sharded: shardfx.ShardedModel) -> None:
    for name, parameter in sharded.named_parameters():
        everywhere = 1 < parameter.device_mesh.size() == dist.get_world_size()
        if everywhere and all(placement.is_replicate() for placement in parameter.placements):
            copies = [None] * dist.get_world_size()
            dist.all_gather_object(copies, checksum(parameter.to_local()))
            run.expect(len(set(copies)) == 1, f"the ranks' copies of {name} have drifted apart")


def dropout(run: Run, **options: Any) -> None:
    """The gradient must be the slope of the loss under the same draws, and the next step must draw anew."""
    sharded, inputs = compile_model(run, Decoder(dropout=0.3), DP, **options), batch(0, run.device)
    params = {name: parameter.detach() for name, parameter in sharded.named_parameters()}
    name, distance = "blocks.0.qkv.weight", 0.05
    gradient = sharded.value_and_grad(params, *inputs)[1][name]
    norm = gradient.full_tensor().norm()
    up, down = (
        sharded.value_and_grad(params | {name: params[name] + gradient * (size / norm)}, *inputs)[0]
        for size in (distance, -distance)
    )
    run.expect_close(name, {"slope": (up - down) / (2 * distance)}, {"slope": norm}, 2e-2)
    with _no_waiting(sharded):
        first, second = (sharded.forward_backward(*inputs) for _ in range(2))
    run.expect(float(first) != float(second), "two steps drew the same dropout")


def backward_outside_sdpa_kernel(run: Run) -> None:
    """With dropout, a backward on another kernel than its forward would draw another mask."""
    gradients, inputs = [], batch(0, run.device)
    for inside in (True, False):
        sharded = compile_model(run, Decoder(dropout=0.125), DP + BF16, autograd=True, seed=0)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            value = criterion(sharded(*inputs), inputs[0])
            if inside:
                value.backward()
        if not inside:
            value.backward()
        gradients.append(sharded.full_grads())
    run.expect_close("outside against inside", gradients[1], gradients[0], 1e-2)


def _train(sharded: shardfx.ShardedModel, optimizer: torch.optim.Optimizer, steps: range) -> Tensor:
    losses = []
    for step in steps:
        losses.append(sharded.forward_backward(*batch(step)))
        sharded.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)


def checkpoint(run: Run) -> None:
    """A run that loads a checkpoint has the saved weights, and goes on like the run that saved it."""
    saving, loading = (compile_model(run, Decoder(dropout=0.125), FSDP, seed=seed) for seed in (0, 1))
    optimizers = _adamw(saving), _adamw(loading)
    _train(saving, optimizers[0], range(2))
    shardfx.save(run.folder / "checkpoint", saving, optimizers[0])
    shardfx.load(run.folder / "checkpoint", loading, optimizers[1])
    run.expect_close("loaded", loading.full_state_dict(), saving.full_state_dict(), 0.0)
    # Not bit for bit, because some CUDA kernels add in an order that varies.
    expected, actual = (
        {"losses": _train(model, optimizer, range(2, 6))}
        for model, optimizer in zip((saving, loading), optimizers, strict=True)
    )
    run.expect_close("resumed", actual, expected, 1e-5)


def distributed_muon(run: Run) -> None:
    """Muon magnifies rounding, so the reference steps from the sharded model's gradients."""
    reference = Decoder().to(run.device)
    sharded = compile_model(run, copy.deepcopy(reference), FSDP)
    matrices = [[p for p in model.parameters() if p.dim() == 2] for model in (reference, sharded)]
    optimizers = torch.optim.Muon(matrices[0]), shardfx.distribute_optimizer(torch.optim.Muon, matrices[1])
    for step in range(2):
        sharded.forward_backward(*batch(step))
        for plain, parameter in zip(*matrices, strict=True):
            plain.grad = parameter.grad.full_tensor()
        optimizers[0].step()
        with _no_waiting(sharded):
            optimizers[1].step()
    run.expect_close("weights", sharded.full_state_dict(), reference.state_dict(), 1e-5)


def profile(run: Run) -> None:
    """The spans between CUDA events must add up to the time that the host measures around them."""
    sharded = compile_model(run, Decoder(), FSDP)
    optimizer = _adamw(sharded)
    _train(sharded, optimizer, range(3))
    with sharded.profile() as report:
        began = time.perf_counter()
        _train(sharded, optimizer, range(3)).cpu()
        seconds = time.perf_counter() - began
    own = report.ranks.get(dist.get_rank())
    if own is not None:
        run.expect_small("the total time", abs(sum(span.seconds for span in own.spans) / seconds - 1), 0.2)
        run.expect(own.modules["blocks.0.qkv"].seconds > 0, "blocks.0.qkv took no time")


def sharded_init(run: Run) -> None:
    def initialize(module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter)[0].zero_()

    models = [compile_model(run, Decoder(), spec) for spec in (DP, FSDP)]
    for model in models:
        model.init_weights(initialize, sharded=True)
    expected, actual = (model.full_state_dict() for model in models)
    run.expect_close("fsdp against dp", actual, expected, 0.0)
    run.expect_small("the standard deviation", abs(float(actual["embed.weight"].std()) - 1), 0.03)


def loss_curve(run: Run, steps: int = 40) -> None:
    reference, spec = Decoder().to(run.device), FSDP + BF16
    sharded = compile_model(run, copy.deepcopy(reference), spec)
    losses, optimizer = _train(sharded, _adamw(sharded), range(steps)), _adamw(reference)
    for step, value in enumerate(losses):
        expected = _plain_step(run, reference, spec, step)
        run.expect_close(f"step {step}", {"loss": value}, {"loss": expected}, 2e-2)
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    first, last = float(losses[0]), float(losses[-1])
    run.expect(last < first / 2, f"the loss fell only from {first:.3f} to {last:.3f}")


def checks(setup: Setup) -> Iterator[Check]:
    layouts = {"dp": DP} if setup.ranks == 1 else _LAYOUTS
    layouts = layouts | {"fsdp, bf16": FSDP + BF16}
    if "eager" in setup.backends:
        yield from _layout_checks(layouts, "eager", setup.own_gpus)
        yield from _one_rank_checks() if setup.ranks == 1 else _multi_rank_checks()
        yield Check("autograd=True", partial(parity, spec=FSDP, autograd=True))
        yield Check("offloading", partial(parity, spec=FSDP + _OFFLOAD))
        yield Check("eager modules", eager_modules)
        yield Check("dropout", dropout)
        yield Check("checkpoint", checkpoint)
        yield Check("init_weights(sharded=True)", sharded_init)
        yield Check("profile", profile)
        yield Check("distributed Muon", distributed_muon)
        yield Check("loss curve, bf16", loss_curve)
    if "inductor" in setup.backends:
        # Compiling takes most of the time, so ranks that only share a GPU compile one layout.
        few = layouts if setup.ranks == 1 or setup.own_gpus else {"tp": layouts["tp"]}
        yield from _layout_checks(few, "inductor", setup.own_gpus)
        if setup.ranks == 1:
            yield Check("dropout, inductor", partial(dropout, backend="inductor"))


def _layout_checks(layouts: dict[str, str], backend: str, graphs: bool) -> Iterator[Check]:
    for name, spec in layouts.items():
        check = partial(parity, spec=spec, backend=backend)
        yield Check(f"{name}, {backend}", check)
        if graphs:
            yield Check(f"{name}, {backend}, CUDA graphs", partial(check, cuda_graphs=True))


def _one_rank_checks() -> Iterator[Check]:
    for mask in MASKS[1:]:
        yield Check(f"{mask}, fp32", partial(parity, spec=DP, mask=mask))
        yield Check(f"{mask}, bf16", partial(parity, spec=DP + BF16, mask=mask))
    packed = partial(parity, spec=DP + BF16, mask="documents", host_inputs=True)
    yield Check("documents in host memory, bf16", packed)
    yield Check("experts, bf16", partial(parity, spec=_EP + BF16, routed=True))
    yield Check("autograd=True, backward outside sdpa_kernel", backward_outside_sdpa_kernel)


def _multi_rank_checks() -> Iterator[Check]:
    for method, mask in (
        ("ring", "documents"),
        ("ring", "padding"),
        ("all_to_all", "window"),
        ("gather", "causal"),
    ):
        spec = f"{_CP}attention method={method}\n{BF16}"
        yield Check(
            f"split sequence, {method}, {mask}", partial(parity, spec=spec, mask=mask, host_inputs=True)
        )
    for method in ("gather", "all_to_all"):
        spec = f"{_EP}experts method={method}\n{BF16}"
        yield Check(f"experts, {method}", partial(parity, spec=spec, routed=True))
    yield Check("tp in two halves", partial(parity, spec=_LAYOUTS["tp"] + "overlap on"))
