"""The collectives that gather stored weights and average their gradients, without a program.

A weight has three layouts. It is *stored* as the spec says. A compiled module takes it *local*: gathered over
the data and `fsdp` axes, but still split for tensor parallelism. Eager code takes it *full*.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.capture.precision import parameter_dtype
from shardfx.compiler.ir.collectives import Collective, Exchange, Kind, TensorSpec
from shardfx.compiler.ir.dtypes import DTYPES
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.spec import Spec
from shardfx.passes.rank.plan_exchange import GroupView
from shardfx.runtime.execute.channel import Channel
from shardfx.runtime.model.shards import Shards

Dims = tuple[Axes, ...]


class Hop(NamedTuple):
    """One collective of one tensor, with the axes of each dim before it and after it."""

    kind: Kind
    axes: Axes
    source: Dims
    target: Dims


def _gathers(source: Dims, target: Dims) -> list[Hop]:
    hops = []
    for dim, axes in enumerate(source):
        if axes != target[dim]:
            hops.append(Hop("all_gather", axes, source, source := (*source[:dim], (), *source[dim + 1 :])))
    return hops


class Transfer:
    """Some tensors on their way through their hops. All ranks must advance their transfers in one order."""

    def __init__(self, tensors: dict[str, Tensor], stages: Iterator[bool]) -> None:
        self._tensors, self._stages = tensors, stages
        self._has_more = next(stages, False)

    def advance(self) -> bool:
        """Wait for the hop under way and start the next. Return whether there was one to start."""
        if started := self._has_more:
            self._has_more = next(self._stages)
        return started

    def wait(self) -> dict[str, Tensor]:
        for _ in self._stages:
            pass
        return self._tensors


class Transfers:
    def __init__(self, shards: Shards, spec: Spec) -> None:
        self._shards, self._mesh, self._world = shards, shards.mesh, shards.world
        reduce = spec.precision.reduce if spec.precision else None
        self._reduce_dtype = DTYPES[reduce] if reduce else None
        self._channel = functools.lru_cache(4096)(self._make_channel)
        self.local, self.to_local, self.to_full, self.to_stored = {}, {}, {}, {}
        self.replicated = set[str]()  # those whose gradients take only an all-reduce over the data axes
        for name, stored in shards.storage.items():
            dims = tuple(map(self._busy, stored.dims))
            gathered = {*spec.data_axes, *stored.fsdp_axes}
            local = tuple(axes if gathered.isdisjoint(axes) else () for axes in dims)
            dtype = parameter_dtype(spec, shards.parameters[name])
            self.local[name] = replace(stored, dims=local, dtype=dtype, fsdp_axes=(), offloaded=False)
            gathers = self.to_local[name] = _gathers(dims, local)
            self.to_full[name] = _gathers(local, ((),) * len(dims))
            hops = [Hop("reduce_scatter", hop.axes, hop.target, hop.source) for hop in reversed(gathers)]
            # Replicas inside a data shard too, because their eager code may round differently.
            if copies := self._busy(shards.parameters[name].sharding.copied_over):
                if not (hops or stored.owner) and set(copies) <= set(spec.data_axes):
                    self.replicated.add(name)
                hops.append(Hop("all_reduce", copies, dims, dims))
            self.to_stored[name] = hops

    def connect(self) -> None:
        """Make the process groups. All ranks call this together."""
        routes = (*self.to_local.values(), *self.to_full.values(), *self.to_stored.values())
        self._world.connect(self._mesh, sorted({hop.axes for hops in routes for hop in hops}), (), None)

    def gather(self, stored: Mapping[str, Tensor]) -> Transfer:
        """Start to gather the local weights from these shards."""
        tensors = {
            name: self._world.upload(shard).to(self.local[name].dtype) for name, shard in stored.items()
        }
        transfer = Transfer(tensors, self._run(tensors, self.to_local))
        while transfer.advance():
            pass
        return transfer

    def full(self, name: str, local: Tensor) -> Tensor:
        """Return a full weight. All ranks of a data shard call this together."""
        tensors, stored = {name: local}, self.local[name]
        if self._shards.regions[name] is None:
            tensors[name] = local.new_empty(stored.shape)
        else:
            Transfer(tensors, self._run(tensors, self.to_full)).wait()
        if stored.owner:
            tensors[name] = tensors[name].clone()
            self._shards.grid.broadcast(stored.owner[:1], f"lending {name}", tensors[name], stored.owner[1])
        return tensors[name]

    def reduce(self, gradients: Mapping[str, Tensor | None]) -> Transfer:
        """Start to average the gradients of local weights. None counts as zeros."""
        tensors = {}
        for name, gradient in gradients.items():
            dtype = self._shards.storage[name].dtype
            dtype = self._reduce_dtype if self._reduce_dtype and dtype.is_floating_point else dtype
            if gradient is None:
                shape = self._shape(name, self.local[name].dims)
                gradient = torch.zeros(shape, dtype=dtype, device=self._world.device)
            tensors[name] = gradient.to(dtype)
        return Transfer(tensors, self._run(tensors, self.to_stored))

    def _run(self, tensors: dict[str, Tensor], routes: Mapping[str, Sequence[Hop]]) -> Iterator[bool]:
        """Start each hop, and yield whether another follows. The results replace the values of `tensors`."""
        count = max((len(routes[name]) for name in tensors), default=0)
        for at in range(count):
            buckets = defaultdict(list)
            for name in tensors:
                if at < len(routes[name]):
                    hop = routes[name][at]
                    buckets[hop.kind, hop.axes, tensors[name].dtype].append((name, hop))
            waits = [self._start(tuple(bucket), tensors) for bucket in buckets.values()]
            yield at + 1 < count
            for wait in waits:
                wait()

    def _start(self, bucket: tuple[tuple[str, Hop], ...], tensors: dict[str, Tensor]) -> Callable[[], None]:
        names = [name for name, _ in bucket]
        operands = [tensors.pop(name) for name in names]
        channel, shapes = self._channel(bucket, operands[0].dtype), [operand.shape for operand in operands]
        if is_flat := bucket[0][1].kind == "all_reduce":
            operands = [torch.cat([operand.reshape(-1) for operand in operands])]
        handle = channel.start(*operands)

        def wait() -> None:
            results = channel.wait(handle)
            if is_flat:
                pieces = results[0].split([shape.numel() for shape in shapes])
                results = list(map(Tensor.view, pieces, shapes))
            tensors.update(zip(names, results, strict=True))

        return wait

    def _make_channel(self, bucket: tuple[tuple[str, Hop], ...], dtype: torch.dtype) -> Channel:
        mesh, rank, (kind, axes, *_) = self._mesh, self._world.rank, bucket[0][1]
        collective = Collective(kind, axes, role="weight", params=tuple(name for name, _ in bucket))
        if kind != "all_gather":
            collective = replace(collective, role="gradient", divisor=mesh.size(*axes))
        group, tensor_specs = GroupView(mesh, self._shards.grid.coordinates, axes), []
        for name, hop in bucket:
            shape = self.local[name].shape
            source, target = (Layout.chunked(mesh, dims, shape) for dims in (hop.source, hop.target))
            split_sizes = group.split_sizes(collective, shape, source, target)
            tensor_specs.append(TensorSpec(self._shape(name, hop.target), dtype, *split_sizes))
        if kind == "all_reduce":
            numel = sum(torch.Size(tensor_spec.shape).numel() for tensor_spec in tensor_specs)
            tensor_specs = [TensorSpec((numel,), dtype, donated=True)]
        exchange = Exchange(collective, rank, mesh.group(axes, rank), tuple(tensor_specs), "eager modules")
        return Channel(self._world, exchange, self._world.over(mesh, axes))

    def _shape(self, name: str, dims: Dims) -> tuple[int, ...]:
        shape = self.local[name].shape
        return Layout.chunked(self._mesh, dims, shape).local_shape(
            shape, self._mesh, self._shards.grid.coordinates
        )

    def _busy(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if self._mesh.size(axis) > 1)
