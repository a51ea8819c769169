"""Checks the CUDA path on however many GPUs there are: parity, no waits for the device, and speed."""

from __future__ import annotations

import argparse
import copy
import functools
import operator
import sys
from contextlib import AbstractContextManager
from unittest import mock

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.nn import functional

import shardfx
from benchmarks.launch import launch
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import Collective, Cut, Exchange, Parcel
from shardfx.compiler.ir.graph import call, info, outputs, placeholders, tensor_type
from shardfx.compiler.ir.verify import Dialect
from shardfx.passes import driver
from shardfx.passes.request import Context
from shardfx.runtime.cluster.checksums import checksum

DP = "mesh dp=*\ninput ** (dp, ...)\n"
SPECS = {
    "dp": DP,
    "fsdp": DP + "fsdp dp",
    "tp": "mesh tp=*\nparam **.up.weight (tp, _)\nparam **.down.weight (_, tp)",
    "zero_bubble": "mesh pp=*\nmicrobatches 4\npipeline pp schedule=zero_bubble",
}
TWO_AXES = SPECS["tp"].replace("tp=*", "dp=* tp=2") + "\ninput ** (dp, ...)\nfsdp dp"
STEPS = 4  # a CUDA graph is recorded at the second


class _Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout, self.norm = dropout, nn.LayerNorm(64)
        self.qkv, self.up, self.down = nn.Linear(64, 192), nn.Linear(64, 101), nn.Linear(101, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        return x + self.down(functional.gelu(self.up(mixed.transpose(1, 2).flatten(2))))


class _Model(nn.Module):
    """Plain torch, so that parity can be checked where transformers is missing."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(211, 64), nn.Linear(64, 211)
        self.blocks = nn.Sequential(*(_Block(dropout) for _ in range(max(2, dist.get_world_size()))))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def _keep_collectives(graph: fx.Graph, context: Context) -> None:
    """One rank needs no collectives. This pass puts them back, so that one GPU can try NCCL's transport."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in placeholders(graph):
        if info(node).port.kind == "param":
            _pass_through(node, "all_gather", first)
    for emit in outputs(graph):
        for kind in ("reduce_scatter", "all_to_all", "all_reduce"):
            _pass_through(emit.args[0], kind, emit)


def _pass_through(value: fx.Node, kind: str, anchor: fx.Node) -> None:
    graph, typed, users = value.graph, tensor_type(value), [it for it in value.users if it >= anchor]
    numel = typed.nbytes // typed.dtype.itemsize
    cut = Cut((1, numel, 1), (((0, numel),),))
    send = cut if kind in ("reduce_scatter", "all_to_all") else None
    parcel = Parcel(typed.shape, typed.dtype, send, cut if kind in ("all_gather", "all_to_all") else None)
    facts = info(value).but(port=None, overwrites=None)
    planned = Exchange(Collective(kind, ("dp",)), 0, (0,), (parcel,), "gpu-check")
    with graph.inserting_before(anchor):
        start = call(graph, collectives.start, (value,), facts.but(type=None, exchange=planned))
        wait = call(graph, collectives.wait, (start,), facts.but(type=(typed,)))
        result = call(graph, operator.getitem, (wait, 0), facts)
    for user in users:
        user.replace_input_with(value, result)


def collectives_kept() -> AbstractContextManager[object]:
    at = [it.name for it in driver.PASSES].index("flatten")
    added = [driver.Pass("keep_collectives", "rank", Dialect.LOCAL, _keep_collectives)] * (
        dist.get_world_size() == 1
    )
    return mock.patch.object(driver, "PASSES", (*driver.PASSES[:at], *added, *driver.PASSES[at:]))


def _compile(model: nn.Module, spec: str, device: torch.device, **options: object) -> shardfx.ShardedModel:
    example = (_tokens(0, device),) if "pipeline" in spec else None
    return shardfx.compile(model, spec, example=example, device=device, **options)


def _tokens(seed: int, device: torch.device) -> torch.Tensor:
    rows = 4 * dist.get_world_size() + 1
    return torch.randint(211, (rows, 33), generator=torch.Generator().manual_seed(seed)).to(device)


def _without_waiting(sharded: shardfx.ShardedModel, tokens: torch.Tensor, checked: bool) -> torch.Tensor:
    if not (checked and sharded._world.on_nccl):
        return sharded.forward_backward(tokens)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return sharded.forward_backward(tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def parity(device: torch.device, spec: str, options: dict) -> None:
    """Train beside one process. fp32 takes the memory-efficient attention kernel, and bf16 flash."""
    bf16, reference = "bf16" in spec, _Model().to(device)
    sharded = _compile(copy.deepcopy(reference), spec, device, **options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (reference, sharded)]
    for step in range(STEPS):
        tokens = _tokens(step, device)
        loss = _without_waiting(sharded, tokens, checked=step > 1)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            expected = reference(tokens)
        expected.backward()
        found = {"loss": loss.cpu(), **sharded.full_grads()}
        for name, wanted in {
            "loss": expected,
            **{n: it.grad for n, it in reference.named_parameters()},
        }.items():
            error = float((found[name] - wanted.detach().cpu()).norm() / wanted.detach().norm().cpu())
            if not error <= (3e-2 if bf16 else 1e-4):
                raise AssertionError(f"at step {step}, {name} is off by {error:.1e} of its norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    _require_equal_copies(sharded)


def _require_equal_copies(sharded: shardfx.ShardedModel) -> None:
    for name, parameter in sharded.named_parameters():
        everywhere = parameter.device_mesh.size() == dist.get_world_size()
        if everywhere and all(placement.is_replicate() for placement in parameter.placements):
            copies = [None] * dist.get_world_size()
            dist.all_gather_object(copies, checksum(parameter.to_local()))
            if len(set(copies)) > 1:
                raise AssertionError(f"the ranks' copies of {name} have drifted apart")


def dropout(device: torch.device, spec: str, options: dict) -> None:
    """The gradient must be the slope of the loss under the same draws, and the next step must draw anew."""
    sharded, tokens = _compile(_Model(0.3), spec, device, **options), _tokens(0, device)
    params = {name: it.detach() for name, it in sharded.named_parameters()}
    name = "blocks.0.qkv.weight"
    gradient = sharded.value_and_grad(params, tokens)[1][name]
    slope = float(gradient.full_tensor().norm())
    up, down = (
        float(sharded.value_and_grad(params | {name: params[name] + gradient * (size / slope)}, tokens)[0])
        for size in (0.05, -0.05)
    )
    if not abs((up - down) / 0.1 - slope) <= 0.02 * slope:
        raise AssertionError(
            f"the gradient's norm is {slope}, but the loss has a slope of {(up - down) / 0.1}"
        )
    if len({float(_without_waiting(sharded, tokens, checked=True)) for _ in range(2)}) == 1:
        raise AssertionError("two steps drew the same dropout")


def _check_all(device: torch.device, backends: list[str], graphs: bool) -> None:
    names = ["dp"] if dist.get_world_size() == 1 else list(SPECS)
    cases = [(parity, name, SPECS[name], {"backend": it}) for it in backends for name in names]
    cases += [
        (parity, "bf16", SPECS["fsdp"] + "\nprecision compute=bf16", {"backend": it}) for it in backends
    ]
    cases += [(*case[:3], case[3] | {"cuda_graphs": True}) for case in cases if graphs]
    cases += [(dropout, "dp", DP, {"backend": it}) for it in backends]
    for check, name, spec, options in cases:
        with collectives_kept():
            check(device, spec, options)
        if not dist.get_rank():
            print(f"  ok  {check.__name__}, {name}, {options}", flush=True)


def _race_alone(device: torch.device, size: object, rounds: int, compiled: bool = True) -> dict:
    from benchmarks import contestants, steps

    job = contestants.Job(size, device, compiled, torch.bfloat16)
    makers = {
        "torch.compile": functools.partial(contestants.alone, job),
        "shardfx": functools.partial(contestants.ours, DP, job),
        "reduce-overhead": functools.partial(contestants.alone, job, mode="reduce-overhead"),
        "shardfx, cuda_graphs": functools.partial(contestants.ours, DP, job, cuda_graphs=True),
    }
    return steps.take_turns(makers, device, rounds)


def _benchmark(count: int) -> None:
    try:
        from benchmarks import contestants, steps
    except ImportError as error:
        sys.exit(f"Parity holds, but the benchmark did not run: {error}. It needs transformers.")
    billion = contestants.Size(hidden=2048, intermediate=5632, vocabulary=32000, batch=2, seq=2048, layers=18)
    for model, size in (contestants.SIZES | {"1B": billion}).items():
        (figures,) = launch(1, "cuda", _race_alone, size, 50)
        steps.heading(f"{model} Llama, bf16, one GPU")
        for pair in (("torch.compile", "shardfx"), ("reduce-overhead", "shardfx, cuda_graphs")):
            steps.report([{name: figures[name] for name in pair}], pair[1:])
        for compiled in (False, True) if count > 1 and size is not billion else ():
            steps.heading(f"{model} Llama, {'compiled' if compiled else 'eager'}")
            for strategy in steps.HEATS:
                # The model has 4 key heads, and the pipeline 4 microbatches.
                steps.race(strategy, size, compiled, 50, 4 if count >= 4 else 2, "cuda")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=("eager", "inductor"), default=["eager", "inductor"])
    parser.add_argument(
        "--rehearse", action="store_true", help="run the checks on the CPU, to try this script"
    )
    options = parser.parse_args()
    if options.rehearse:
        print("A rehearsal on the CPU, with NCCL's lowering over Gloo. It says nothing about any GPU.")
        for ranks in (1, 2):
            launch(ranks, "cpu", _check_all, options.backends, False, SHARDFX_TRANSPORT="native")
        return
    if not (count := torch.cuda.device_count()):
        sys.exit(f"No GPU found, so nothing was checked. {sys.executable} has torch {torch.__version__}.")
    print(f"torch {torch.__version__}, {count} x {torch.cuda.get_device_name()}")
    for ranks in (1, max(2, count)):
        print(f"{ranks} on NCCL" if ranks <= count else "2 that share the card, over Gloo", flush=True)
        launch(ranks, "cuda", _check_all, options.backends, ranks <= count)
    if count >= 4:
        print("4 with two communicators at once, on one hardware queue", flush=True)
        launch(4, "cuda", parity, TWO_AXES, {}, CUDA_DEVICE_MAX_CONNECTIONS="1")
    _benchmark(count)


if __name__ == "__main__":
    main()
