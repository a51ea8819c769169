"""Check a spec's numbers: run every rank's program in one process, and compare with eager PyTorch."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.errors import RunError, ShardfxError, first_few
from shardfx.compiler.ir.graph import Port, result_types
from shardfx.compiler.ops.collectives import ALL_GATHER, ALL_REDUCE
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.quantized import with_weights_taken_apart
from shardfx.compiler.spec import Spec, load_spec
from shardfx.compiler.torch_private import unwrap_compiled
from shardfx.eager.discovery import traceable_parts, whole_or_parts
from shardfx.frontend import Arguments, Compiler, Options, split_example
from shardfx.plans import Plan
from shardfx.runtime.model.members import check_shardable
from shardfx.searching import complete
from shardfx.verification.ranks import Shard, mean_gradients, run_ranks
from shardfx.verification.reference import run_eagerly

Example = tuple[Any, ...] | Mapping[str, Any]
Values = Mapping[Port, Tensor]

# A tensor may differ by this fraction of its largest value, by the coarsest dtype that the step uses.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-15, torch.float64: 2**-40}
# Cancellation can make rounding errors larger than that, as in a gradient that is zero in theory. So a tensor
# may also differ by a few times what eager PyTorch's own does when the weights move by one rounding.
_NOISE_RUNS, _NOISE_FACTOR = 3, 4
_LISTED = 5


@dataclass(frozen=True)
class Report:
    """The result of `verify`. `bool(report)` is `report.ok`."""

    ok: bool
    text: str
    plan: Plan = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


@with_weights_taken_apart(lasting=False)
def verify(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str],
    *,
    example: Example | list[Example],
    loss: Callable[..., Any] | None = None,
    world_size: int | None = None,
    per_rank: bool = False,
    autograd: bool = False,
) -> Report:
    """Compare the loss, gradients and buffers of one training step under `spec` with eager PyTorch's.

    Both run on the CPU in this process, and draw the same random values. The model is left unchanged.

    Args:
        example: A tuple of positional inputs, or a dict of keyword ones. It is the global batch. With
            `per_rank` it is every data shard's batch, or a list with one batch for each.
        per_rank: Compare with DDP's numbers, which are the mean of eager PyTorch's gradients on the batches.
        autograd: Compare the model's outputs, and backpropagate a made-up gradient from the first output.
    """
    model = unwrap_compiled(model)
    is_list = (
        per_rank
        and isinstance(example, list)
        and all(isinstance(batch, tuple | list | Mapping) for batch in example)
    )
    examples = [split_example(batch) for batch in (example if is_list else [example])]
    _state(model)  # which raises if the model lacks values
    options = Options(loss, autograd=autograd, per_rank=per_rank, verified=True)
    check_shardable(model)
    compiler = Compiler(
        model, complete(model, load_spec(spec), examples[0], options, world_size), options, world_size
    )
    return whole_or_parts(
        compiler,
        lambda: _compare(compiler, examples),
        lambda reason: _compare_parts(compiler, examples, reason),
    )


def _compare_parts(compiler: Compiler, examples: Sequence[Arguments], reason: str) -> Report:
    """Compare each compiled module on the arguments that it gets. The eager code needs no comparison."""
    reports: dict[str, Report] = {}
    for example in examples:
        for part, arguments in traceable_parts(
            compiler, compiler.bind_example(example), reason, only_largest=False
        ):
            report = reports[part.path] = _compare(part, [arguments])
            if not report.ok:
                return replace(report, text=f"{report.text}\nThat is for the compiled module {part.path}.")
    if not reports:
        raise ShardfxError(
            f"All of the model runs eagerly, so there is no program to verify.\n{reason}".strip()
        )
    names = ", ".join(first_few(list(reports), 8))
    text = (
        f"OK: under mesh {compiler.mesh}, the compiled modules equal DDP: {names}. "
        f"The rest of the model runs eagerly, which this does not simulate.\n{reason}"
    )
    return replace(next(iter(reports.values())), text=text.strip())


def _compare(compiler: Compiler, examples: Sequence[Arguments]) -> Report:
    model, loss, per_rank = compiler.model, compiler.options.loss, compiler.options.per_rank
    state, mesh, data_axes = _state(model), compiler.mesh, compiler.spec.data_axes
    if len(examples) not in (1, count := mesh.size(*data_axes)):
        raise ShardfxError(f"mesh {mesh} has {count} data shards, but example has {len(examples)} batches.")
    labels = [f" on data shard {index}" * (len(examples) > 1) for index in range(len(examples))]
    shards = [_compile(compiler, *pair) for pair in zip(examples, labels, strict=True)]
    by_rank = [
        shards[mesh.index(data_axes, mesh.coordinates(rank)) % len(shards)] for rank in range(mesh.world_size)
    ]

    def eager(state: Values) -> Values:
        runs = []
        for shard in shards:
            request, values = shard.partition.request, {**state, **shard.values}
            run = run_eagerly(
                model, loss, shard.call, compiler.spec, request.batch, request.trace.skips, values
            )
            runs.append(shard.labelled(run))
        return {port: tensor for run in runs for port, tensor in run.items()} | mean_gradients(runs)

    try:
        expected = eager(state)
    except Exception as error:
        raise ShardfxError(f"The example fails in eager PyTorch. {type(error).__name__}: {error}") from error
    mesh_text, partition = f"mesh {mesh}", shards[0].partition
    try:
        ranks = run_ranks(by_rank, state)
    except (AssertionError, RuntimeError, IndexError, RunError) as error:
        text = f"FAILED: {mesh_text} does not run, though one process does. {error}\n{_ADVICE}"
        return Report(False, text, Plan(partition))

    gaps = {port: _largest_gap(port, expected, ranks, by_rank) for port in _ports(expected, ranks)}
    dtype = _coarsest_dtype(partition.request.trace.graph, shards[0].programs[0].graph)
    allowed = {port: _TOLERANCES[dtype] * _scale(tensor) for port, tensor in expected.items()}
    # Nor is a gradient held to less than one float32 rounding of the largest gradient.
    grads = [port for port in expected if port.kind == "grad"]
    floor = min(torch.finfo(dtype).eps, 2**-23) * max((_scale(expected[port]) for port in grads), default=0)
    allowed |= {port: max(allowed[port], floor) for port in grads}
    if any(allowed.get(port, 0) < gap.size < math.inf for port, gap in gaps.items()):
        for run in range(_NOISE_RUNS):
            for port, tensor in eager(_rounded_differently(state, dtype, run)).items():
                noise = _differences(tensor, expected[port]).nan_to_num(posinf=0)
                allowed[port] = max(allowed[port], _NOISE_FACTOR * _scale(noise))
    reference = "DDP" if per_rank else "one process"
    return Report(*_verdict(mesh_text, reference, gaps, allowed, expected), Plan(partition))


def _compile(compiler: Compiler, example: Arguments, label: str) -> Shard:
    call = compiler.bind_example(example)
    values = {Port("input", name): _real(name, tensor.contiguous()) for name, tensor in call.tensors.items()}
    partition = compiler.partition(call)
    trace = partition.request.trace
    if any(node.target in (ALL_REDUCE, ALL_GATHER) for node in trace.graph.nodes):
        raise ShardfxError("The model communicates between data shards, which it cannot do in one process.")
    call = call.with_tensors({port.name: tensor for port, tensor in values.items()})
    values |= {Port("constant", name): _real(name, tensor) for name, tensor in trace.constants.items()}
    programs = [compiler.program(partition, rank) for rank in range(compiler.mesh.world_size)]
    return Shard(call, partition, programs, values, label)


def _real(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        raise ShardfxError(f"{name} is sharded already. Call verify before shardfx.compile.")
    if tensor.is_meta:
        raise ShardfxError(f"verify needs values, but {name} is on the meta device. Use a small real model.")
    return plain(tensor).cpu()


def _state(model: nn.Module) -> dict[Port, Tensor]:
    state = {Port("param", name): _real(name, tensor) for name, tensor in model.named_parameters()}
    state |= {Port("buffer", name): _real(name, tensor) for name, tensor in model.named_buffers()}
    return state | {Port("key", "key"): call_key(0, 0)}


def _ports(expected: Values, ranks: list[dict[Port, Tensor]]) -> list[Port]:
    return list(dict.fromkeys([*expected, *(port for outputs in ranks for port in outputs)]))


@dataclass(frozen=True)
class _Gap:
    size: float  # infinite where no tolerance applies
    text: str = ""


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _differences(actual: Tensor, expected: Tensor) -> Tensor:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (_wide(actual) - _wide(expected)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _scale(tensor: Tensor) -> float:
    """Return the largest finite magnitude, or 0 for integers, which must be exactly equal."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return float(_wide(tensor).abs().nan_to_num(0, 0).max())


def _largest_gap(
    port: Port, expected: Values, ranks: list[dict[Port, Tensor]], by_rank: Sequence[Shard]
) -> _Gap:
    """Return the largest error in any rank's copy or shard, which also catches replicas that drift apart."""
    if port not in expected:
        return _Gap(math.inf, "it is None in one process, but not on the ranks")
    largest, partition = _Gap(0), by_rank[0].partition
    for rank, actual in enumerate(ranks):
        region = partition.storage[port.name].region(partition.mesh, rank) if port.kind == "grad" else ()
        if region is None or not (port.kind == "grad" or port.name.endswith(by_rank[rank].label)):
            continue
        wanted = expected[port][region]
        if port not in actual:
            return _Gap(math.inf, f"it is None on rank {rank}, but not in one process")
        if (actual[port].shape, actual[port].dtype) != (wanted.shape, wanted.dtype):
            ours, theirs = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (actual[port], wanted))
            return _Gap(math.inf, f"rank {rank} has {ours}, and should have {theirs}")
        differences = _differences(actual[port], wanted)
        if differences.numel() and float(differences.max()) > largest.size:
            worst = tuple(map(int, torch.unravel_index(differences.argmax(), differences.shape)))
            starts = [run.start for run in region] or [0] * len(worst)
            index = [offset + start for offset, start in zip(worst, starts, strict=True)]
            place = f" at {index}" if index else ""
            ours, theirs = (f"{tensor[worst].item():.7g}" for tensor in (actual[port], wanted))
            largest = _Gap(
                float(differences.max()), f"rank {rank} has {ours}{place}, and one process {theirs}"
            )
    return largest


def _coarsest_dtype(*graphs: fx.Graph) -> torch.dtype:
    nodes = [node for graph in graphs for node in graph.nodes if node.op != "output"]
    used = {kind.dtype for node in nodes for kind in result_types(node) if kind}
    return next((dtype for dtype in _TOLERANCES if dtype in used), torch.float32)


def _rounded_differently(values: Values, dtype: torch.dtype, seed: int) -> Values:
    generator, eps = torch.Generator().manual_seed(seed), torch.finfo(dtype).eps

    def nudge(tensor: Tensor) -> Tensor:
        return tensor * torch.empty_like(tensor).uniform_(-eps, eps, generator=generator).add_(1)

    return {
        port: nudge(tensor) if port.kind == "param" and tensor.is_floating_point() else tensor
        for port, tensor in values.items()
    }


_ADVICE = (
    "If the model has a custom op, check its register_rule. If few elements differ, rounding may have "
    "changed the outcome of a ReLU or a topk: try model.double(). Otherwise the model computes something "
    "else when it is traced, or shardfx has a bug."
)


def _name(port: Port) -> str:
    nouns = {
        "grad": "the gradient of ",
        "buffer": "the buffer ",
        "result": "the " * port.name.startswith("loss"),
    }
    return nouns[port.kind] + port.name


def _verdict(
    mesh_text: str, reference: str, gaps: Mapping[Port, _Gap], allowed: Mapping[Port, float], expected: Values
) -> tuple[bool, str]:
    wrong = [port for port, gap in gaps.items() if gap.size > allowed.get(port, 0)]
    if wrong:
        head = f"FAILED: {mesh_text} differs from {reference} in {len(wrong)} of {len(gaps)} tensors."
        lines = []
        for port in wrong:
            limit = f" (tolerance {allowed[port]:.2g})" if gaps[port].size < math.inf else ""
            lines.append(f"{_name(port)}: {gaps[port].text}{limit}")
        return False, "\n".join(["\n  ".join([head, *first_few(lines, _LISTED)]), _ADVICE])
    counts = Counter(port.kind for port in gaps)
    losses = [
        tensor.item()
        for port, tensor in expected.items()
        if port.kind == "result" and port.name.startswith("loss")
    ]
    results = f"the loss ({', '.join(f'{loss:.7g}' for loss in losses)})" if losses else "the outputs"
    closest = max((gap.size / allowed[port] for port, gap in gaps.items() if gap.size), default=0)
    text = (
        f"OK: {mesh_text} equals {reference} in {results}, gradients ({counts['grad']}) and "
        f"buffers ({counts['buffer']}). The largest difference is {closest:.0%} of its tolerance."
    )
    caveat = (
        "" if all(map(math.isfinite, losses)) else " The loss is not finite in either, so this shows little."
    )
    return True, text + caveat
