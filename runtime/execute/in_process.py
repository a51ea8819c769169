"""Run every rank's program in one process, with collectives done by copying.

It needs no process group, and is strict where real backends are silent: a tensor whose shape or dtype
is not the planned one is an error. `shardfx.verify` and most tests are built on it.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir import bucket_ops
from shardfx.compiler.ir.collectives import Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.graph import Origin, Port, TensorType, body, info, outputs, placeholders
from shardfx.compiler.ir.inplace import OVERWRITING
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.program import CallBlock, Program, Start, Wait
from shardfx.compiler.ir.ragged import with_real_rows
from shardfx.compiler.ir.sizes import NO_SIZES, Bindings, bound
from shardfx.runtime.cluster.host_link import HostLink

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "first": lambda first, other: first,
}

Values = Mapping[Port, torch.Tensor]
# What each rank has put into one communication.
_Meeting = dict[int, tuple[Exchange, list[torch.Tensor]]]


def simulate(
    programs: Sequence[Program], inputs: Sequence[Values], sizes: Bindings = NO_SIZES
) -> list[dict[Port, torch.Tensor]]:
    """The outputs of each rank, given its inputs."""
    meetings: dict[Hashable, _Meeting] = defaultdict(dict)
    results: list[dict[Port, torch.Tensor]] = [{} for _ in programs]
    running = {
        rank: _run(program, inputs[rank], sizes, meetings, results[rank])
        for rank, program in enumerate(programs)
    }
    waiting: dict[int, Wait | None] = {}
    with torch.no_grad():
        while running:
            before, waiting = waiting, {rank: next(steps, None) for rank, steps in running.items()}
            if waiting.keys() == before.keys() and all(
                wait is before[rank] for rank, wait in waiting.items()
            ):
                places = "; ".join(
                    f"rank {rank} at {wait.exchange.cause}" for rank, wait in waiting.items() if wait
                )
                raise RunError(f"The ranks wait for each other: {places}.")
            running = {rank: steps for rank, steps in running.items() if waiting[rank]}
    return results


def _run(
    program: Program,
    inputs: Values,
    sizes: Bindings,
    meetings: dict[Hashable, _Meeting],
    results: dict[Port, torch.Tensor],
) -> Iterator[Wait]:
    """Run one rank, yielding a `Wait` for as long as it has to wait there."""
    inputs = {**inputs, **{Port("constant", name): value for name, value in program.constants.items()}}
    values = program.values([inputs[port] for port in program.inputs])
    turns, host_link = Counter[Hashable](), HostLink(torch.device("cpu"))
    for instruction in program.code:
        operands = [values[number] for number in instruction.operands]
        assert not any(operand is None for operand in operands), (
            f"{instruction} reads a value that is not there"
        )
        for number in instruction.frees:
            values[number] = None
        if isinstance(instruction, CallBlock):
            bindings = {**sizes, MICROBATCH: instruction.action.microbatch}
            produced = _call(
                program.blocks[instruction.block],
                [*operands, *(n.value(bindings) for n in instruction.integers)],
                instruction,
                sizes,
            )
        elif isinstance(instruction, Start) and instruction.exchange.is_copy:
            produced = [host_link.start(instruction.exchange.collective.kind, operands)]
        elif isinstance(instruction, Wait) and instruction.exchange.is_copy:
            produced = host_link.wait(operands[0])
        elif isinstance(instruction, Start):
            produced = [_start(bound(instruction.exchange, sizes), operands, meetings, turns)]
        else:
            assert isinstance(instruction, Wait)
            while len(operands[0]) < len(instruction.exchange.group):
                yield instruction
            produced = _finish(operands[0], program.rank)
        for kept, value in zip(instruction.results, produced, strict=True):
            if kept is not None:
                values[kept] = value
    results.update(zip(program.outputs, (values[number] for number in program.results), strict=True))


def _call(block: fx.Graph, arguments: list[Any], call: CallBlock, sizes: Bindings) -> list[Any]:
    values = dict(zip(placeholders(block), arguments, strict=True))
    last_users = {value: node for node in block.nodes for value in node.all_input_nodes}
    for node, value in values.items():
        _check_type(node, value, call.origins[0], sizes)
    for node, origin in zip(body(block), call.origins, strict=True):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        assert callable(node.target)
        if (taken := info(node).overwrites) is not None:
            values[node] = OVERWRITING[node.target](*args, **kwargs, out=args[taken])
        elif node.target in (torch.ops.aten.empty.memory_format, bucket_ops.empty):
            values[node] = _spoiled(node.target(*args, **kwargs))
        else:
            values[node] = node.target(*args, **kwargs)
        _check_type(node, values[node], origin, sizes)
        for value in node.all_input_nodes:
            if last_users[value] is node:
                del values[value]
    return [values[node] for node in outputs(block)]


def _check_type(node: fx.Node, value: Any, origin: Origin, sizes: Bindings) -> None:
    if isinstance(kind := info(node).type, TensorType):
        kind = bound(kind, sizes) if sizes else kind
        known = slice(1 if info(node).ragged else 0, None)
        assert (value.shape[known], value.dtype) == (kind.shape[known], kind.dtype), (
            f"{node.format_node()} from {origin} is {value.dtype} {value.shape}, not {kind}"
        )


def _start(
    transfer: Exchange,
    tensors: Sequence[torch.Tensor],
    meetings: dict[Hashable, _Meeting],
    turns: Counter[Hashable],
) -> _Meeting:
    if transfer.collective.ragged:
        transfer, tensors = with_real_rows(transfer, tensors)
    kind = transfer.collective.kind
    upward = (kind == "send") == (transfer.member == 0) if kind in ("send", "recv") else None
    key = (transfer.group, upward, turns[transfer.group, upward])
    turns[transfer.group, upward] += 1
    meeting = meetings[key]
    meeting[transfer.rank] = transfer, [tensor.clone() for tensor in tensors]
    if len(meeting) == len(transfer.group):
        del meetings[key]
    for tensor_spec, tensor in zip(transfer.tensor_specs, tensors, strict=False):
        # A real runtime may overwrite these, so anything that still reads one must go wrong here too.
        if tensor_spec.donated and tensor.is_contiguous():
            _spoiled(tensor)
    return meeting


def _spoiled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def _finish(meeting: _Meeting, rank: int) -> list[torch.Tensor]:
    transfer = meeting[rank][0]
    kind = transfer.collective.kind
    if kind == "send":
        return []
    if kind == "recv":
        return [tensor.contiguous() for other in meeting if other != rank for tensor in meeting[other][1]]
    senders = [meeting[member] for member in transfer.group]
    assert all(theirs.collective == transfer.collective for theirs, _ in senders), "ranks are out of step"
    return [
        _assemble(
            transfer,
            tensor_spec,
            [
                _piece(tensors[at], theirs.tensor_specs[at].send, transfer.member)
                for theirs, tensors in senders
            ],
        )
        for at, tensor_spec in enumerate(transfer.tensor_specs)
    ]


def _indices(split_sizes: SplitSizes, member: int) -> torch.Tensor:
    return torch.tensor(
        [at for start, stop in split_sizes.runs[member] for at in range(start, stop)],
        dtype=torch.int64,
        device="cpu",
    )


def _piece(tensor: torch.Tensor, split_sizes: SplitSizes | None, member: int) -> torch.Tensor:
    return (
        tensor if split_sizes is None else tensor.reshape(split_sizes.view)[:, _indices(split_sizes, member)]
    )


def _assemble(transfer: Exchange, tensor_spec: TensorSpec, arrived: list[torch.Tensor]) -> torch.Tensor:
    split_sizes = tensor_spec.receive
    if split_sizes is None:
        total = functools.reduce(_COMBINE[transfer.collective.reduction], arrived)
        divisor = transfer.collective.divisor
        return (total / divisor if divisor > 1 else total).reshape(tensor_spec.shape).contiguous()
    result = arrived[0].new_empty(split_sizes.view)
    for member, piece in enumerate(arrived):
        indices = _indices(split_sizes, member)
        result[:, indices] = piece.reshape(split_sizes.view[0], len(indices), split_sizes.view[2])
    return result.view(tensor_spec.shape)
