"""Replaces a model's parameters with this rank's shards, as DTensors, and keeps track of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardfx.compiler.errors import RunError, first_few
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.torch_private import local_shard, mark_as_parameter, version
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.fused_adam import update_shards_directly
from shardfx.runtime.model.members import buffers_of, check_no_hooks, parameters_of
from shardfx.runtime.model.misuse import refuse_new_data, retire
from shardfx.runtime.transport.base import broadcast
from shardfx.runtime.transport.pending import Group


class Shards:
    """A model's parameters and buffers on one rank, each under its first name.

    A parameter is a DTensor over the whole mesh or, under a pipeline, over its stage's ranks, and then it is
    empty on the others. Buffers are plain tensors, whole on every rank.
    """

    def __init__(self, model: nn.Module, storage: Mapping[str, Storage], mesh: Mesh, world: World) -> None:
        self.model, self.storage, self.mesh, self.world = model, storage, mesh, world
        self.members = parameters_of(model)
        self.parameters: dict[str, DTensor] = {}
        self.regions = {name: storage[name].region(mesh, world.rank) for name in self.members}
        self._meshes: dict[tuple[str, int] | None, DeviceMesh] = {}
        # What was on the meta device, with the version that it has for as long as nothing is written to it.
        self._blank: dict[str, tuple[torch.Tensor, int]] = {}

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """Put shards of rank 0's values into the model, and take them out again if the block fails."""
        buffers = buffers_of(self.model)
        members = {**self.members, **buffers}
        originals = {name: member.get() for name, member in members.items()}
        made = self._distribute(originals)
        # A buffer that is on the right device stays the same object, for whatever else refers to it.
        kept = {
            name
            for name in buffers
            if originals[name].device == self.world.device and name not in self._blank
        }
        try:
            for name, member in members.items():
                member.set(originals[name] if name in kept else made[name])
            yield
        except BaseException:
            for name, member in members.items():
                member.set(originals[name])
            raise
        for name in kept:
            write_buffer(originals[name], made[name])
        for name in self.members:
            retire(originals[name])

    def local(self, name: str) -> torch.Tensor:
        return local_shard(self.parameters[name])

    def shard_of(self, name: str, whole: torch.Tensor) -> DTensor:
        """This rank's part of `whole`, copied into a DTensor that is laid out like the parameter."""
        return self._dtensor(name, self.parameters[name].stride(), whole)

    def locals_of(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """This rank's shards of other values for all parameters, given sharded like them or whole."""
        if odd := values.keys() ^ self.parameters.keys():
            name = min(odd)
            raise RunError(
                f"The dict {'has the unknown key' if name in values else 'lacks'} {name}. Pass one with the "
                "keys of dict(sharded.named_parameters())."
            )
        shards = {}
        for name, own in self.parameters.items():
            value = values[name]
            if not isinstance(value, torch.Tensor) or (value.shape, value.dtype) != (own.shape, own.dtype):
                raise RunError(
                    f"The value of {name} must be a {own.dtype} tensor of shape {list(own.shape)}."
                )
            if not isinstance(value, DTensor):
                value = self.shard_of(name, value)
            elif (value.device_mesh, value.placements) != (own.device_mesh, own.placements):
                raise RunError(
                    f"The value of {name} is sharded as {value.placements}, and the parameter as "
                    f"{own.placements}. Redistribute it, or pass the whole tensor."
                )
            shard = local_shard(value).detach()
            if self.regions[name] is not None:
                shards[name] = with_strides_of(local_shard(own), shard)
        return shards

    def unfilled(self) -> list[str]:
        """The parameters and buffers that were on the meta device, and have had no values since."""
        if self._blank:
            current = {**dict(self.model.named_buffers()), **self.parameters}
            self._blank = {
                name: (tensor, blank_version)
                for name, (tensor, blank_version) in self._blank.items()
                if current.get(name) is tensor and version(tensor) == blank_version
            }
        return list(self._blank)

    def mark_filled(self, names: Iterable[str]) -> None:
        """For code that writes to local shards, which the DTensors around them cannot notice."""
        for name in names:
            self._blank.pop(name, None)

    def check(self) -> None:
        """Raise unless the model still holds these shards, and all have values."""
        if unfilled := self.unfilled():
            raise RunError(
                "These tensors were built on the meta device and have no values yet: "
                f"{', '.join(first_few(unfilled, 8))}. Fill them with shardfx.load_safetensors, shardfx.load "
                "or sharded.init_weights. Under shardfx.empty_weights(), buffers keep the values that their "
                "modules compute."
            )
        for name, parameter in self.parameters.items():
            for table, key in self.members[name].slots:
                if table.get(key) is not parameter:
                    raise RunError(
                        f"{name} was replaced after shardfx.compile. Change the model's structure before "
                        "compiling, and afterwards only write values into its parameters."
                    )

    def check_structure(self) -> None:
        """Raise if parameters were added, converted or hooked. This is too slow for every step."""
        if added := [name for name in parameters_of(self.model) if name not in self.members]:
            raise RunError(
                f"{added[0]} was added after shardfx.compile. Add all parameters before compiling."
            )
        for name, parameter in self.parameters.items():
            check_no_hooks(name, parameter)
            shard = local_shard(parameter)
            if shard.dtype != self.storage[name].dtype or shard.device != self.world.device:
                raise RunError(
                    f"{name} has become {shard.dtype} on {shard.device}. Convert the model before "
                    "shardfx.compile, and choose the device with its `device` argument."
                )

    def _distribute(self, originals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        world = self.world
        with world.roll_call("compile") as roll:
            roll.note = [name for name, tensor in originals.items() if tensor.is_meta and not world.rank]
        blank = set(roll.notes[0])
        made: dict[str, Any] = {}
        with world.guard("sharding the parameters"), torch.no_grad():
            everyone = world.everyone()
            for axis in self.mesh.axes:
                world.over(self.mesh, (axis,))
            # One whole tensor at a time, so that a rank whose model is on meta never holds more.
            for name, original in originals.items():
                whole = None if name in blank else _from_rank_0(everyone, world.wire_device, name, original)
                stride = torch.empty_like(original, device="meta").stride()
                if name in self.members:
                    # Not by `nn.Parameter`, whose `detach` moves another stage's empty shard to the CPU.
                    made[name] = self._dtensor(name, stride, whole).requires_grad_(original.requires_grad)
                    mark_as_parameter(made[name])
                    # Libraries mark parameters with attributes, such as one that turns off weight decay.
                    vars(made[name]).update(vars(original))
                    self.parameters[name] = made[name]
                else:
                    made[name] = _filled(torch.empty_like(original, device=world.device), whole)
                    made[name].requires_grad_(original.requires_grad)
                if whole is None:
                    self._blank[name] = (made[name], version(made[name]))
        return made

    def _dtensor(self, name: str, stride: tuple[int, ...], whole: torch.Tensor | None) -> DTensor:
        storage, region = self.storage[name], self.regions[name]
        if region is None:
            # `from_local` empties this itself, but takes a 0-d parameter's shape from it first.
            shard = torch.empty((), dtype=storage.dtype, device=self.world.device)
        else:
            order = sorted(range(len(stride)), key=lambda dim: -stride[dim])
            shape = [part.stop - part.start for part in region]
            shard = torch.empty_permuted(shape, order, dtype=storage.dtype, device=self.world.device)
            _filled(shard, None if whole is None else whole.detach()[region])
        mesh = self._device_mesh(storage.owner)
        dims = {axis: dim for dim, axes in enumerate(storage.dims) for axis in axes}
        placements = [
            Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh.mesh_dim_names or ()
        ]
        return DTensor.from_local(shard, mesh, placements, shape=torch.Size(storage.shape), stride=stride)

    def _device_mesh(self, owner: tuple[str, int] | None) -> DeviceMesh:
        if owner not in self._meshes:
            axes, ranks = self.mesh.axes, torch.arange(self.mesh.world_size).view(self.mesh.sizes)
            groups = {axis: self.world.over(self.mesh, (axis,)) for axis in axes}
            if owner is not None and len(axes) > 1:
                ranks = ranks.select(axes.index(owner[0]), owner[1])
                del groups[owner[0]]
            elif owner is not None:
                # A DeviceMesh needs an axis, even for one rank.
                ranks = ranks.narrow(0, owner[1], 1)
                groups[owner[0]] = self.world.over(self.mesh, ())
            # Another stage's mesh gets this stage's groups. DTensor never uses those of a mesh without its
            # rank.
            self._meshes[owner] = DeviceMesh.from_group(
                [group.backend for group in groups.values()],
                self.world.device.type,
                ranks,
                mesh_dim_names=tuple(groups),
            )
            refuse_new_data(self._meshes[owner])
            update_shards_directly()
        return self._meshes[owner]


def with_strides_of(model: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if values.stride() == model.stride():
        return values
    return model.new_empty_strided(model.shape, model.stride()).copy_(values)


def write_buffer(buffer: torch.Tensor, values: torch.Tensor) -> None:
    """Copy into a buffer, which may be an expanded tensor whose elements share memory."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in buffer.stride())
    buffer.data[once].copy_(values[once])


def _from_rank_0(group: Group, device: torch.device, name: str, own: torch.Tensor) -> torch.Tensor:
    if group.member == 0:
        whole = own.detach().to(device).contiguous()
    else:
        whole = torch.empty(own.shape, dtype=own.dtype, device=device)
    broadcast(group, f"the broadcast of rank 0's {name}", whole, root=0)
    return whole


def _filled(tensor: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    if values is not None:
        return tensor.copy_(values)
    # NaN, so that filling only a part cannot go unnoticed.
    return tensor.fill_(float("nan") if tensor.is_floating_point() else 0)
