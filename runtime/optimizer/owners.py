"""Chooses the rank that updates each parameter, and moves tensors between their shards and that rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.tensor import ShardedTensor
from shardfx.runtime.transport.pending import PendingOps

_ALIGNMENT_BYTES = 16  # so that a piece of a buffer can be viewed as any dtype


def update_cost(shape: Sequence[int]) -> float:
    """Return the relative cost of an update: that of a Newton-Schulz iteration, for a matrix."""
    numel = math.prod(shape)
    if len(shape) < 2 or not numel:
        return numel
    # Three dims are a stack of matrices, as for experts. More are a convolution's, which is flattened.
    short, long = sorted(shape[1:] if len(shape) == 3 else (shape[0], numel // shape[0]))
    return numel * short * (2 + short / long)


def choose_owners(costs: Sequence[float], totals: list[float]) -> list[int]:
    """Return a rank for each cost of one parameter group, and add the costs to the ranks' `totals`.

    Each group is balanced by itself first, because another group may run a much cheaper algorithm.
    """
    owners, loads = [0] * len(costs), [0.0] * len(totals)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        *_, owners[index] = min(zip(loads, totals, itertools.count()))
        loads[owners[index]] += costs[index]
        totals[owners[index]] += costs[index]
    return owners


def gather_to_owners(world: World, tensors: Sequence[tuple[ShardedTensor, int]]) -> list[Tensor | None]:
    """Return the full value of each tensor on its owner, and None on the other ranks."""
    outgoing, incoming = _by_rank(world), _by_rank(world)
    full_tensors: list[Tensor | None] = []
    for tensor, owner in tensors:
        sharding, shard, full = tensor.sharding, local_shard(tensor), None
        senders = sharding.grid.mesh.group(sharding.divided_over, owner)  # the replica that the owner is in
        if owner == world.rank:
            full = shard.new_empty_strided(tensor.shape, tensor.stride())
            for rank in senders:
                if (region := sharding.regions[rank]) is not None:
                    incoming[rank].append(full[region])
        if sharding.region is not None and world.rank in senders:
            outgoing[owner].append(shard)
        full_tensors.append(full)
    _all_to_all(world, "sending parameters and gradients to their owners", outgoing, incoming)
    return full_tensors


def scatter_from_owners(world: World, updates: Sequence[tuple[ShardedTensor, int, Tensor | None]]) -> None:
    """Write to each parameter the full value that its owner has."""
    outgoing, incoming = _by_rank(world), _by_rank(world)
    for parameter, owner, full in updates:
        parameter.await_uploads()
        for rank, region in enumerate(parameter.sharding.regions if full is not None else ()):
            if full is not None and region is not None:
                outgoing[rank].append(full[region])
        if parameter.sharding.region is not None:
            incoming[owner].append(local_shard(parameter).data)
    _all_to_all(world, "sending updated parameters from their owners", outgoing, incoming)
    for parameter, _, _ in updates:
        parameter.lineage.root.mix(1)
        torch.autograd.graph.increment_version(parameter)


def _by_rank(world: World) -> list[list[Tensor]]:
    return [[] for _ in range(world.size)]


def _all_to_all(
    world: World, activity: str, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]
) -> None:
    """Copy the tensors of `outgoing[rank]` into those that `rank` lists for this one in its `incoming`."""
    for target, source in zip(incoming[world.rank], outgoing[world.rank], strict=True):
        target.copy_(source)
    outgoing[world.rank] = incoming[world.rank] = []
    sent, sent_sizes, sent_pieces = _buffer(outgoing, world.wire_device)
    received, received_sizes, received_pieces = _buffer(incoming, world.wire_device)
    for piece, source in zip(sent_pieces, itertools.chain(*outgoing), strict=True):
        piece.copy_(source)
    group = world.everyone()
    pending = PendingOps(group, activity)
    arguments = received, sent, received_sizes, sent_sizes, dist.AllToAllOptions()
    pending.collective(group.backend.alltoall_base, *arguments, sent_bytes=sent.nbytes)
    pending.wait()
    for target, piece in zip(itertools.chain(*incoming), received_pieces, strict=True):
        target.copy_(piece)


def _buffer(by_rank: list[list[Tensor]], device: torch.device) -> tuple[Tensor, list[int], list[Tensor]]:
    """Return a buffer of bytes, the size of each rank's part, and a view of it like each tensor."""
    sizes = [[tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in tensors] for tensors in by_rank]
    buffer = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8, device=device)
    padded = zip(buffer.split([*itertools.chain(*sizes)]), itertools.chain(*by_rank), strict=True)
    pieces = [piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for piece, tensor in padded]
    return buffer, list(map(sum, sizes)), pieces
