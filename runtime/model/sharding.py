"""Which part of a stored tensor each rank holds, and the collectives that put the parts together."""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.torch_private import dtensor_spec
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.cluster.lone_reads import Read
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.lineage import Lineage
from shardfx.runtime.model.versions import Versions
from shardfx.runtime.transport.base import as_bytes, broadcast, reducible, restored
from shardfx.runtime.transport.pending import PendingOps

Region = tuple[slice, ...]


class Grid:
    """A model's mesh, laid over the ranks of its job."""

    def __init__(self, mesh: Mesh, world: World) -> None:
        self.mesh, self.world = mesh, world
        self.coordinates = mesh.coordinates(world.rank)
        self.calls = 0  # how many of the model's calls have passed their consistency check
        # This rank's stage, once the script holds gradients that the other stages lack.
        self.independent_stages: tuple[int, ...] = ()
        # What was computed from one sharded tensor since the last call, with its sharding and strides.
        self.new_copies: weakref.WeakKeyDictionary[Lineage, tuple[Sharding, tuple[int, ...]]] = (
            weakref.WeakKeyDictionary()
        )
        self.device_mesh = functools.cache(self._device_mesh)
        self.replicated = functools.lru_cache(1024)(self._replicated)

    def count_call(self) -> None:
        self.calls += 1

    def all_gather(self, axes: Axes, activity: str, part: torch.Tensor) -> torch.Tensor:
        """Stack `part` from each rank of this rank's group over `axes`. All parts have one shape."""
        group = self.world.over(self.mesh, axes)
        sent = part.to(self.world.wire_device).contiguous()
        parts = sent.new_empty((len(group.ranks), *part.shape))
        if part.numel():
            # Not `allgather`, which on NCCL in torch 2.16 is one broadcast for each rank.
            method = group.backend.allgather_into_tensor_coalesced
            pending = PendingOps(group, activity)
            sent_bytes = len(group.others) * sent.nbytes
            pending.collective(method, [as_bytes(parts)], [as_bytes(sent)], sent_bytes=sent_bytes)
            pending.wait()
        return parts.to(part.device)

    def stack_from_all(
        self, call: str, local: torch.Tensor, compare: Callable[[ConsistencyCheck], None], read: Read | None
    ) -> torch.Tensor:
        """Stack a few numbers from every rank. Gathering serves any reduction, and a NaN survives it.

        On Gloo the numbers are the payload of a consistency check, to which `compare` may add values. On NCCL
        that check would be an extra round between hosts. So it is merged into the next check, unless there is
        a `read`, which this rank may be making alone.
        """
        world = self.world
        is_postponed = world.on_nccl and read is None
        with world.postponed_check(call) if is_postponed else world.consistency_check(call, read) as check:
            compare(check)
            if not world.on_nccl:
                check.payload = bytes(as_bytes(local.cpu().contiguous()).tolist()).hex()
        if read is not None and read.is_alone:
            return local[None]  # the caller has the full tensors instead
        if world.on_nccl:
            with world.abort_on_error(call):
                return self.all_gather(self.mesh.axes, call, local)
        numbers = torch.frombuffer(bytearray.fromhex("".join(check.payloads)), dtype=local.dtype)
        return numbers.view(world.size, *local.shape).to(local.device)

    def mean(self, activity: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the mean of `tensor` over all ranks."""
        group = self.world.over(self.mesh, self.mesh.axes)
        total = reducible(tensor.to(self.world.wire_device).contiguous() / self.world.size)
        pending = PendingOps(group, activity)
        pending.collective(group.backend.allreduce, [total], sent_bytes=2 * total.nbytes)
        pending.wait()
        return restored(total, tensor.dtype).view(tensor.shape).to(tensor.device)

    def broadcast(self, axes: Axes, activity: str, tensor: torch.Tensor, root: int = 0) -> None:
        group, sent = self.world.over(self.mesh, axes), tensor.to(self.world.wire_device).contiguous()
        broadcast(group, activity, sent, root)
        if group.member != root:  # the root's tensor may be a parameter that a backward has yet to read
            tensor.copy_(sent)

    def _replicated(self, shape: torch.Size) -> Sharding:
        storage = Storage(tuple(shape), torch.float32, ((),) * len(shape))
        return Sharding(self, f"a tensor of shape {list(shape)}", storage)

    def _device_mesh(self, owner: tuple[str, int] | None) -> DeviceMesh:
        axes, ranks = self.mesh.axes, torch.arange(self.mesh.world_size, device="cpu").view(self.mesh.sizes)
        groups = {axis: self.world.over(self.mesh, (axis,)) for axis in axes}
        if owner is not None and len(axes) > 1:
            ranks = ranks.select(axes.index(owner[0]), owner[1])
            del groups[owner[0]]
        elif owner is not None:
            # A DeviceMesh needs an axis, even for one rank.
            ranks = ranks.narrow(0, owner[1], 1)
            groups[owner[0]] = self.world.over(self.mesh, ())
        # Another stage's mesh gets this stage's groups. DTensor never uses those of a mesh without its rank.
        backends = [group.backend for group in groups.values()]
        return DeviceMesh.from_group(backends, self.world.device.type, ranks, mesh_dim_names=tuple(groups))


class Sharding:
    """How the parameter `name` is divided among the ranks. Its gradient and optimizer state share this."""

    def __init__(self, grid: Grid, name: str, storage: Storage) -> None:
        mesh, owner = grid.mesh, storage.owner
        self.grid, self.name, self._storage = grid, name, storage
        self.shape, self.offloaded = torch.Size(storage.shape), storage.offloaded
        self.key = (mesh, storage.shape, storage.dims, owner)
        self.region = storage.region(mesh, grid.world.rank)  # None on another stage
        self.local_shape = (0,) if self.region is None else sizes_of(self.region)
        dims = {axis: dim for dim, axes in enumerate(storage.dims) for axis in axes}
        self._axes = mesh.ordered(dims)
        self.divided_over = dividing = (*self._axes, *(owner or ())[:1])
        self.replicated = mesh.size(*dividing) == 1  # every rank has all of it
        self.versions = None if self.replicated else Versions(grid.world.reads)
        self.copied_over = tuple(axis for axis in mesh.axes if axis not in dividing)
        self.name_digest = zlib.crc32(name.encode())
        # Of the ranks that hold the same part, the first one counts it in a sum.
        first = not any(grid.coordinates[axis] for axis in self.copied_over)
        self.counted = first and math.prod(self.local_shape) > 0
        self.device_mesh = grid.device_mesh(owner)
        self.placements = tuple(
            Shard(dims[axis]) if axis in dims else Replicate()
            for axis in self.device_mesh.mesh_dim_names or ()
        )
        self.spec = functools.cache(
            functools.partial(dtensor_spec, self.device_mesh, self.placements, self.shape)
        )

    def new_lineage(self) -> Lineage:
        """Return the lineage of values that shardfx itself has just given a tensor on all ranks."""
        return Lineage(self.name_digest + (self.grid.calls << 32))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def stage(self) -> tuple[int, ...]:
        """The ranks of this rank's pipeline stage, or all ranks if the tensor belongs to no stage."""
        mesh, owner = self.grid.mesh, self._storage.owner or ()
        return mesh.group(tuple(axis for axis in mesh.axes if axis not in owner), self.grid.world.rank)

    def local_view(self, full: torch.Tensor) -> torch.Tensor:
        """Return a view of this rank's part of `full`, which is first broadcast to this shape."""
        expanded = full.expand(self.shape)
        return expanded.new_empty(0) if self.region is None else expanded[self.region]

    def empty(self, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate this rank's shard, with its dims in the memory order of the full tensor's `stride`."""
        order = [0] if self.region is None else sorted(range(len(stride)), key=lambda dim: -stride[dim])
        return torch.empty_permuted(self.local_shape, order, dtype=dtype, device=device)

    def gather(self, shard: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
        """Return the full tensor on every rank. All ranks must have passed a consistency check first."""
        grid, owner, activity = self.grid, self._storage.owner, f"gathering {self.name}"
        full = shard.new_empty_strided(self.shape, stride)
        with grid.world.abort_on_error(activity):
            grid.world.over(grid.mesh, self._axes)  # other stages help to make the group
            if self.region is not None:
                sizes = [math.prod(sizes_of(region)) for region in self._group_regions]
                padded = shard.new_empty(max(sizes))
                padded[: shard.numel()].view(shard.shape).copy_(shard)
                parts = grid.all_gather(self._axes, activity, padded)
                for region, size, part in zip(self._group_regions, sizes, parts, strict=True):
                    full[region] = part[:size].view(sizes_of(region))
            if owner is not None:
                grid.broadcast(owner[:1], activity, full, root=owner[1])
        return full

    def gather_to_host(self, shard: torch.Tensor | None, rank: int | None) -> torch.Tensor | None:
        """Like `gather`, but use no device memory. If `rank` is given, the other ranks get None."""
        world, root, activity = self.grid.world, rank or 0, f"gathering {self.name}"
        is_wanted = rank in (None, world.rank)
        with world.abort_on_error(activity):
            full = torch.empty(self.shape if is_wanted else 0, dtype=self._storage.dtype, device="cpu")
            pending = PendingOps(group := world.everyone(on_host=True), activity)
            if world.rank == root:
                self.assemble(full, shard, pending)
            elif world.rank in self.parts and self.region != self.regions[root]:
                assert shard is not None
                pending.send(as_bytes(shard.detach().cpu().contiguous()), root)
                pending.wait()
            if rank is None:
                broadcast(group, activity, full, root)
        return full if is_wanted else None

    def assemble(self, full: torch.Tensor, shard: torch.Tensor | None, pending: PendingOps) -> None:
        """Fill `full` with this rank's `shard`, and with the bytes that the ranks of `other_parts` send."""
        if shard is not None:
            self.local_view(full).copy_(shard.detach())
        staged = []
        for holder, region in self.other_parts.items():
            buffer = target = full[region]
            if not (target.is_cpu and target.is_contiguous()):
                staged.append((target, buffer := torch.empty(target.shape, dtype=full.dtype, device="cpu")))
            pending.receive(as_bytes(buffer), holder)
        pending.wait()
        for target, buffer in staged:
            target.copy_(buffer)

    @functools.cached_property
    def regions(self) -> tuple[Region | None, ...]:
        """Every rank's `region`."""
        return _all_regions(self._storage, self.grid.mesh)

    @functools.cached_property
    def parts(self) -> dict[int, Region]:
        """The distinct regions that are not empty, by the first rank that holds each."""
        parts: dict[str, tuple[int, Region]] = {}
        for rank, region in enumerate(self.regions):
            if region is not None and all(sizes_of(region)):
                parts.setdefault(repr(region), (rank, region))
        return dict(parts.values())

    @functools.cached_property
    def other_parts(self) -> dict[int, Region]:
        """The `parts` that this rank lacks."""
        return {rank: region for rank, region in self.parts.items() if region != self.region}

    @functools.cached_property
    def _group_regions(self) -> list[Region]:
        mesh = self.grid.mesh
        regions = (self._storage.region(mesh, rank) for rank in mesh.group(self._axes, self.grid.world.rank))
        return [region for region in regions if region is not None]


@functools.lru_cache(256)
def _all_regions(storage: Storage, mesh: Mesh) -> tuple[Region | None, ...]:
    return tuple(storage.region(mesh, rank) for rank in range(mesh.world_size))


def sizes_of(region: Region) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in region)
