"""What the ranks compute, run in one process, for `verify` to compare."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardfx.compiler.capture import Call
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import Program, Start
from shardfx.passes.partition import Partitioned
from shardfx.runtime.execute.in_process import simulate
from shardfx.verification.reference import named_results, output_gradient


@dataclass(frozen=True)
class Shard:
    """One data shard's call in the per-rank view, or the one call of the global view."""

    call: Call
    partition: Partitioned
    programs: Sequence[Program]  # for every rank, as if all had this call
    values: Mapping[Port, Tensor]  # its inputs and constants
    label: str  # added to the names of its results and buffers

    def labelled(self, tensors: Mapping[Port, Tensor]) -> dict[Port, Tensor]:
        return {
            port if port.kind == "grad" else Port(port.kind, port.name + self.label): tensor
            for port, tensor in tensors.items()
        }


def run_ranks(by_rank: Sequence[Shard], state: Mapping[Port, Tensor]) -> list[dict[Port, Tensor]]:
    """Return what each rank has after the step, under the ports that `run_eagerly` uses.

    Shards whose collectives differ run one after the other here, each on all ranks.
    """
    shards = list({id(shard): shard for shard in by_rank}.values())
    if all(_collectives(shard) == _collectives(shards[0]) for shard in shards[1:]):
        return _run(by_rank, state)
    runs = {id(shard): _run([shard] * len(by_rank), state) for shard in shards}
    return [
        runs[id(shard)][rank] | mean_gradients([run[rank] for run in runs.values()])
        for rank, shard in enumerate(by_rank)
    ]


def mean_gradients(by_shard: Sequence[Mapping[Port, Tensor]]) -> dict[Port, Tensor]:
    """Average the data shards' gradients. A missing gradient counts as zeros, as under DDP."""
    ports = dict.fromkeys(port for tensors in by_shard for port in tensors if port.kind == "grad")
    return {
        port: torch.stack([tensors[port] for tensors in by_shard if port in tensors]).sum(0) / len(by_shard)
        for port in ports
    }


def _collectives(shard: Shard) -> list[object]:
    data_axes = set(shard.partition.request.batch.manual_axes)
    starts = (
        instruction
        for program in shard.programs
        for instruction in program.code
        if isinstance(instruction, Start)
    )
    return [
        start.exchange.collective
        for start in starts
        if data_axes.intersection(start.exchange.collective.axes)
    ]


def _run(by_rank: Sequence[Shard], state: Mapping[Port, Tensor]) -> list[dict[Port, Tensor]]:
    programs = [shard.programs[rank] for rank, shard in enumerate(by_rank)]
    inputs = [
        _inputs(program, {**state, **shard.values}) for program, shard in zip(programs, by_rank, strict=True)
    ]
    ranks = []
    for shard, outputs in zip(by_rank, simulate(programs, inputs), strict=True):
        trace = shard.partition.request.trace
        untouched = trace.skips.untouched(state[Port("key", "key")]) if trace.skips else ()
        result = trace.rebuild([outputs[port] for port in trace.outputs if port.kind == "result"])
        buffers = {port: tensor for port, tensor in state.items() if port.kind == "buffer"}
        changed = {
            port: tensor
            for port, tensor in outputs.items()
            if port.kind in ("grad", "buffer") and port not in untouched
        }
        ranks.append(shard.labelled(named_results(result, shard.call.mode) | buffers | changed))
    return ranks


def _inputs(program: Program, values: Mapping[Port, Tensor]) -> dict[Port, Tensor]:
    inputs, types = {}, dict(zip(program.inputs, program.input_types, strict=True))
    for port in program.given:
        if port.kind == "result_grad":
            inputs[port] = output_gradient(types[port].shape, types[port].dtype)
        elif port.kind == "param" and (
            region := program.storage[port.name].region(program.mesh, program.rank)
        ):
            inputs[port] = values[port][region].contiguous()
        else:
            inputs[port] = values[port]
    return inputs
