"""Check a spec's numbers: run every rank's program in one process, and compare with eager PyTorch."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import bind
from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.errors import RunError, ShardfxError, first_few
from shardfx.compiler.ir.graph import Port, result_types
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.spec import Spec, load_spec
from shardfx.frontend import Compiled, Compiler, split_example
from shardfx.passes.request import Backend
from shardfx.planning import Plan
from shardfx.runtime.execute.in_process import simulate
from shardfx.runtime.model.members import check_shardable
from shardfx.searching import complete
from shardfx.shapes.padding import Padding
from shardfx.verification.reference import named_results, run_eagerly

Values = Mapping[Port, Tensor]

# A tensor may differ by this fraction of its largest value, by the coarsest dtype that the step uses.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-15, torch.float64: 2**-40}
# Cancellation can make rounding errors larger than that, as in a gradient that is zero in theory. So a tensor
# may also differ by a few times what eager PyTorch's own does when the weights move by one rounding.
_NOISE_RUNS, _NOISE_FACTOR = 3, 4
_LISTED = 5


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true when `ok` is."""

    ok: bool
    text: str
    plan: Plan = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


def verify(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str],
    *,
    example: tuple[Any, ...] | Mapping[str, Any],
    loss: Callable[..., Any] | None = None,
    world_size: int | None = None,
) -> Report:
    """Compare the loss, gradients and buffers of one `forward_backward` under `spec` with eager PyTorch's.

    Both run on the CPU in this process, and draw the same random values. `example` is a whole batch: a
    tuple of positional inputs, or a dict of keyword ones. The model is left unchanged.
    """
    spec, (args, kwargs) = load_spec(spec), split_example(example)
    call = Padding(spec.pads).apply(bind(model, loss, "train", args, kwargs))
    values = _values(model, call.tensors)
    check_shardable(model)
    spec = complete(model, spec, (args, kwargs), loss, world_size, torch.device("cpu"))
    compiler = Compiler(
        model, spec, loss=loss, world_size=world_size, device=torch.device("cpu"), verified=True
    )
    compiled = compiler.compile("train", args, kwargs)
    values |= {Port("constant", name): _real(name, x) for name, x in compiled.trace.constants.items()}
    call = call.with_tensors({name: values[Port("input", name)] for name in call.tensors})
    eager = functools.partial(
        run_eagerly, model, loss, call, spec, compiled.partition.request.batch, compiled.trace.skips
    )
    try:
        expected = eager(values)
    except Exception as error:
        raise ShardfxError(f"The example fails in eager PyTorch. {type(error).__name__}: {error}") from error
    subject, plan = f"mesh {compiler.mesh}", Plan(compiled.partition)
    try:
        programs = [compiled.partition.program(rank, Backend()) for rank in range(compiler.mesh.world_size)]
        ranks = _run_ranks(compiled, programs, values)
    except (AssertionError, RuntimeError, IndexError, RunError) as error:
        text = f"FAILED: {subject} does not run, though one process does. {error}\n{_ADVICE}"
        return Report(False, text, plan)

    gaps = {port: _largest_gap(port, expected, ranks, compiled) for port in _ports(expected, ranks)}
    dtype = _coarsest_dtype(compiled.trace.graph, programs[0].graph)
    allowed = {port: _TOLERANCES[dtype] * _scale(tensor) for port, tensor in expected.items()}
    # Nor is a gradient held to less than one float32 rounding of the largest gradient.
    grads = [port for port in expected if port.kind == "grad"]
    floor = min(torch.finfo(dtype).eps, 2**-23) * max((_scale(expected[port]) for port in grads), default=0)
    allowed |= {port: max(allowed[port], floor) for port in grads}
    if any(allowed.get(port, 0) < gap.size < math.inf for port, gap in gaps.items()):
        for run in range(_NOISE_RUNS):
            for port, tensor in eager(_rounded_differently(values, dtype, run)).items():
                noise = _differences(tensor, expected[port]).nan_to_num(posinf=0)
                allowed[port] = max(allowed[port], _NOISE_FACTOR * _scale(noise))
    return Report(*_verdict(subject, gaps, allowed, expected), plan)


def _real(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        raise ShardfxError(f"{name} is sharded already. Call verify before shardfx.compile.")
    if tensor.is_meta:
        raise ShardfxError(f"verify needs values, but {name} is on the meta device. Use a small real model.")
    return plain(tensor).cpu()


def _values(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[Port, Tensor]:
    found: dict[Port, Tensor] = {Port("param", name): x for name, x in model.named_parameters()}
    found |= {Port("buffer", name): x for name, x in model.named_buffers()}
    found |= {Port("input", name): x.contiguous() for name, x in inputs.items()}
    return {port: _real(port.name, x) for port, x in found.items()} | {Port("key", "key"): call_key(0, 0)}


def _run_ranks(compiled: Compiled, programs: Sequence[Program], values: Values) -> list[dict[Port, Tensor]]:
    """What each rank has after the step, under the ports that `run_eagerly` uses."""
    partition, trace = compiled.partition, compiled.trace

    def given(port: Port, rank: int) -> Tensor:
        region = partition.storage[port.name].region(partition.mesh, rank) if port.kind == "param" else ()
        return values[port][region].contiguous() if region else values[port]

    ranks, untouched = [], trace.skips.untouched(values[Port("key", "key")]) if trace.skips else ()
    for left in simulate(programs, [{port: given(port, it.rank) for port in it.given} for it in programs]):
        results = named_results(
            trace.rebuild([left[port] for port in trace.outputs if port.kind == "result"])
        )
        buffers = {port: tensor for port, tensor in values.items() if port.kind == "buffer"}
        changed = {port: x for port, x in left.items() if port.kind != "result" and port not in untouched}
        ranks.append(results | buffers | changed)
    return ranks


def _ports(expected: Values, ranks: list[dict[Port, Tensor]]) -> list[Port]:
    return list(dict.fromkeys([*expected, *(port for found in ranks for port in found)]))


@dataclass(frozen=True)
class _Gap:
    size: float  # infinite where no tolerance applies
    text: str = ""


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _differences(found: Tensor, expected: Tensor) -> Tensor:
    same = (found == expected) | (found.isnan() & expected.isnan())
    return (_wide(found) - _wide(expected)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _scale(tensor: Tensor) -> float:
    """The largest finite magnitude. Integers have none, because they must be equal."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return float(_wide(tensor).abs().nan_to_num(0, 0).max())


def _largest_gap(port: Port, expected: Values, ranks: list[dict[Port, Tensor]], compiled: Compiled) -> _Gap:
    """Over every rank's own copy or shard, so that replicas that drift apart are caught."""
    if port not in expected:
        return _Gap(math.inf, "it is None in one process, but not on the ranks")
    largest, partition = _Gap(0), compiled.partition
    for rank, found in enumerate(ranks):
        region = partition.storage[port.name].region(partition.mesh, rank) if port.kind == "grad" else ()
        if region is None:
            continue
        wanted = expected[port][region]
        if port not in found:
            return _Gap(math.inf, f"it is None on rank {rank}, but not in one process")
        if (found[port].shape, found[port].dtype) != (wanted.shape, wanted.dtype):
            ours, theirs = (f"{x.dtype} {list(x.shape)}" for x in (found[port], wanted))
            return _Gap(math.inf, f"rank {rank} has {ours}, and should have {theirs}")
        differences = _differences(found[port], wanted)
        if differences.numel() and float(differences.max()) > largest.size:
            at = tuple(map(int, torch.unravel_index(differences.argmax(), differences.shape)))
            index = (
                [index + part.start for index, part in zip(at, region, strict=True)] if region else list(at)
            )
            place = f" at {index}" if index else ""
            ours, theirs = (f"{x[at].item():.7g}" for x in (found[port], wanted))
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

    def nudge(x: Tensor) -> Tensor:
        return x * torch.empty_like(x).uniform_(-eps, eps, generator=generator).add_(1)

    return {
        port: nudge(x) if port.kind == "param" and x.is_floating_point() else x for port, x in values.items()
    }


_ADVICE = (
    "If the model has a custom op, check its register_rule. If few elements differ, rounding may have tipped "
    "a ReLU or a topk: try model.double(). Otherwise the model computes something else when it is traced, or "
    "shardfx has a bug."
)


def _name(port: Port) -> str:
    nouns = {"grad": "the gradient of ", "buffer": "the buffer ", "result": "the " * (port.name == "loss")}
    return nouns[port.kind] + port.name


def _verdict(
    subject: str, gaps: Mapping[Port, _Gap], allowed: Mapping[Port, float], expected: Values
) -> tuple[bool, str]:
    wrong = [port for port, gap in gaps.items() if gap.size > allowed.get(port, 0)]
    if wrong:
        head, lines = (
            f"FAILED: {subject} differs from one process in {len(wrong)} of {len(gaps)} tensors.",
            [],
        )
        for port in wrong:
            limit = f" (tolerance {allowed[port]:.2g})" if gaps[port].size < math.inf else ""
            lines.append(f"{_name(port)}: {gaps[port].text}{limit}")
        return False, "\n".join(["\n  ".join([head, *first_few(lines, _LISTED)]), _ADVICE])
    counts = Counter(port.kind for port in gaps)
    loss = expected[Port("result", "loss")].item()
    closest = max((gap.size / allowed[port] for port, gap in gaps.items() if gap.size), default=0)
    text = (
        f"OK: {subject} equals one process in the loss ({loss:.7g}), gradients ({counts['grad']}) and "
        f"buffers ({counts['buffer']}). The largest difference is {closest:.0%} of its tolerance."
    )
    caveat = "" if math.isfinite(loss) else " The loss is not finite in either, so this shows little."
    return True, text + caveat
