"""Replaces a model's parameters with this rank's shards, as DTensors, and keeps track of them."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import RunError, first_few
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.torch_private import local_shard, share_hooks, version
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.lone_copies import LoneCopies
from shardfx.runtime.model.members import buffers_of, parameters_of
from shardfx.runtime.model.optimizers import mark_replaced
from shardfx.runtime.model.reading_methods import wrap_reading_methods
from shardfx.runtime.model.reads import sharded_among
from shardfx.runtime.model.sharding import Grid, Sharding
from shardfx.runtime.model.tensor import ShardedTensor, as_parameter, laid_out_like, wrap
from shardfx.runtime.model.writes import AssignedData, ReplicaChecker, compare_lineages
from shardfx.runtime.transport.base import broadcast
from shardfx.runtime.transport.pending import Group

_REPLACED = (
    "{name} was replaced after shardfx.compile. Change the model's structure before compiling, or inside "
    "`with sharded.unsharded(write_back=True) as model:`."
)


class Shards:
    """A model's parameters and buffers on one rank, each under its first name.

    A parameter is a `ShardedTensor` over the whole mesh or, under a pipeline, over its stage's ranks, and
    then it is empty on the others. Buffers are plain tensors, replicated on every rank.
    """

    def __init__(self, model: nn.Module, storage: Mapping[str, Storage], mesh: Mesh, world: World) -> None:
        self.model, self.storage, self.mesh, self.world = model, storage, mesh, world
        self.members = parameters_of(model)
        self.parameters: dict[str, ShardedTensor] = {}
        self.regions = {name: storage[name].region(mesh, world.rank) for name in self.members}
        self.grid = Grid(mesh, world)
        self._replicas, self._assigned = ReplicaChecker(self.grid, {}, {}), AssignedData()
        self.lone_copies = LoneCopies(self.grid, self.parameters)
        # In the per-rank view, this averages the gradients of `no_sync`. With True it broadcasts buffers too.
        self.settle: Callable[[bool], None] = lambda buffers: None
        self.keeps_own_buffers = False  # under `broadcast_buffers=False`, even when saving
        self.is_unsharded = False  # inside `unsharded`
        # The tensors that were on the meta device, each with its version before any write.
        self._blank: dict[str, tuple[torch.Tensor, int]] = {}

    @contextlib.contextmanager
    def installing(self) -> Iterator[None]:
        """Put shards of rank 0's values into the model, and take them out again if the block fails."""
        buffers = buffers_of(self.model)
        members = {**self.members, **buffers}
        originals = {name: member.get() for name, member in members.items()}
        distributed = self._distribute(originals)
        # A buffer that is on the right device stays the same object, for whatever else refers to it.
        kept = {
            name
            for name in buffers
            if originals[name].device == self.world.device and name not in self._blank
        }
        # Before the example is traced, or the first call would find the model changed and trace it again.
        wrapped = wrap_reading_methods(self.model)
        try:
            for name, member in members.items():
                member.set(originals[name] if name in kept else distributed[name])
            yield
        except BaseException:
            for name, member in members.items():
                member.set(originals[name])
            for name in wrapped:
                del vars(self.model)[name]
            raise
        for name in kept:
            write_buffer(originals[name], distributed[name])
        self._replicas = ReplicaChecker(self.grid, self.parameters, buffers)
        if sharded_among(self.parameters.values()):
            self.world.serve_reads()
            self.world.reads.keep_after(self, (self.parameters, self.lone_copies))
        mark_replaced(originals[name] for name in self.members)

    def local(self, name: str) -> torch.Tensor:
        return local_shard(self.parameters[name])

    def device_of(self, name: str) -> torch.device:
        """Return where a parameter is stored."""
        return torch.device("cpu") if self.storage[name].offloaded else self.world.device

    def shard_state_dict(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Return `state_dict` with this rank's shards in place of the parameters' full tensors."""
        if not isinstance(state_dict, Mapping):
            raise RunError(
                f"load_state_dict takes a dict, not a {type(state_dict).__name__}. Load the file first."
            )
        state = OrderedDict(state_dict)
        # Modules read the version of their format from an attribute of the dict.
        vars(state).update(getattr(state_dict, "__dict__", {}))
        with self.world.consistency_check("load_state_dict") as check:
            self.lone_copies.compare(check)
            for first_name, parameter in self.parameters.items():
                for name in self.members[first_name].names:
                    if isinstance(value := state.get(name), torch.Tensor) and value.shape == parameter.shape:
                        state[name] = laid_out_like(parameter, value, checked=False)
        return state

    def locals_of(self, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return this rank's shards of a value for each parameter, given as a shard or a full tensor."""
        if mismatched := values.keys() ^ self.parameters.keys():
            name = min(mismatched)
            raise RunError(
                f"The dict {'has the unknown key' if name in values else 'lacks'} {name}. Pass one with the "
                "keys of dict(sharded.named_parameters())."
            )
        shards = {}
        for name, parameter in self.parameters.items():
            value, shape, dtype = values[name], parameter.shape, parameter.dtype
            if not isinstance(value, torch.Tensor) or (value.shape, value.dtype) != (shape, dtype):
                raise RunError(f"The value of {name} must be a {dtype} tensor of shape {list(shape)}.")
            shard = local_shard(laid_out_like(parameter, value, checked=False))
            if self.regions[name] is not None:
                shards[name] = with_strides_of(local_shard(parameter), shard)
        return shards

    def unfilled(self) -> list[str]:
        """Return the parameters and buffers that were on the meta device, and still have no values."""
        if self._blank:
            current = {**dict(self.model.named_buffers()), **self.parameters}
            self._blank = {
                name: (tensor, blank_version)
                for name, (tensor, blank_version) in self._blank.items()
                if current.get(name) is tensor and version(tensor) == blank_version
            }
        return list(self._blank)

    def mark_filled(self, names: Iterable[str]) -> None:
        """Record that these tensors have values, after writes to local shards, which DTensors cannot see."""
        for name in names:
            self._blank.pop(name, None)
            if (parameter := self.parameters.get(name)) is not None:
                parameter.lineage.root.restart(parameter.sharding.new_lineage())

    def mark_unfilled(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Record that these tensors still lack some of their values, although they were written to."""
        self._blank |= {name: (tensor, version(tensor)) for name, tensor in tensors.items()}

    def check(self, check: ConsistencyCheck) -> None:
        """Fail `check` unless the model still holds these shards, and all ranks made the same writes."""
        self._check_in_place()
        self._assigned.check(self.parameters)
        compare_lineages(check, self.grid, self.parameters)
        self._replicas.compare(check)
        self.lone_copies.compare(check)
        check.afterwards.append(self.grid.count_call)

    def accept_writes(self, buffers: Iterable[str]) -> None:
        """Let these buffers differ between ranks, because the model's own eager code has written them."""
        self._replicas.accept(buffers)

    def check_before_saving(self, check: ConsistencyCheck, state: object = None, copies: bool = True) -> None:
        """Like `check`, but also cover the structure and the sharded tensors anywhere in `state`.

        This does not wait for a GPU, so the caller must compare the replicas' values once they are on the
        host. With `copies=False`, replicated tensors may differ.
        """
        self._check_in_place()
        self.check_structure()
        self._assigned.check(self.parameters)
        others = (tensor for tensor in tensors_in(state) if isinstance(tensor, ShardedTensor))
        tensors = self.parameters | {
            f"saved tensor {number}, like {tensor.sharding.name}": tensor
            for number, tensor in enumerate(others, 1)
        }
        tensors = {
            name: tensor for name, tensor in tensors.items() if copies or not tensor.sharding.replicated
        }
        compare_lineages(check, self.grid, tensors)
        check.afterwards.append(lambda: self.settle(True))

    def check_before_gathering(self, check: ConsistencyCheck) -> None:
        """Like `check_before_saving`, but wait for the GPU, and compare the replicas by value."""

        def finish_comparing() -> None:
            self.world.deferred.run_all()
            with self.world.consistency_check("comparing writes") as second_check:
                compare_lineages(second_check, self.grid, self.parameters)
            self._replicas.require_equal(self.parameters)

        self.check_before_saving(check)
        self._replicas.compare(check)
        check.afterwards.append(finish_comparing)

    def _check_in_place(self) -> None:
        if self.is_unsharded:
            raise RunError("Inside `with sharded.unsharded() as model:`, call `model`, and not `sharded`.")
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
                    raise RunError(_REPLACED.format(name=name))
            shard = local_shard(parameter)
            if shard.dtype != self.storage[name].dtype or shard.device != self.device_of(name):
                raise RunError(
                    f"{name} has become {shard.dtype} on {shard.device}. Convert the model before "
                    "shardfx.compile, and choose the device with its `device` argument."
                )

    def check_before_loading(self, check: ConsistencyCheck) -> None:
        """Check the structure, and complete the copies that one rank has made of the present weights."""
        self.check_structure()
        self.lone_copies.compare(check)

    def check_structure(self) -> None:
        """Raise if parameters were added or replaced. This is too slow for every step."""
        for name, parameter in self.model.named_parameters():
            if name not in self.members:
                raise RunError(
                    f"{name} was added after shardfx.compile. Add all parameters before compiling."
                )
            if id(parameter) != id(self.parameters[name]):
                raise RunError(_REPLACED.format(name=name))

    def _distribute(self, originals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        world = self.world
        with world.consistency_check("compile") as check:
            check.payload = [name for name, tensor in originals.items() if tensor.is_meta and not world.rank]
        blank = set(check.payloads[0])
        distributed: dict[str, Any] = {}
        with world.abort_on_error("sharding the parameters"), torch.no_grad():
            everyone = world.everyone()
            for axis in self.mesh.axes:
                world.over(self.mesh, (axis,))
            # One full tensor at a time, so that a rank whose model is on meta never holds more.
            for name, original in originals.items():
                full = None if name in blank else _from_rank_0(everyone, world.wire_device, name, original)
                if name in self.members:
                    distributed[name] = self.parameters[name] = self._parameter(name, original, full)
                else:
                    distributed[name] = _filled(torch.empty_like(original, device=world.device), full)
                    distributed[name].requires_grad_(original.requires_grad)
                if full is None:
                    self._blank[name] = (distributed[name], version(distributed[name]))
        return distributed

    def _parameter(self, name: str, original: torch.Tensor, full: torch.Tensor | None) -> ShardedTensor:
        sharding = Sharding(self.grid, name, self.storage[name])
        stride = torch.empty_like(original, device="meta").stride()
        if self.storage[name].offloaded:
            shard = self.world.host_link.empty_like(
                sharding.empty(stride, original.dtype, torch.device("meta"))
            )
        else:
            shard = sharding.empty(stride, original.dtype, self.world.device)
        _filled(shard, None if full is None else sharding.local_view(full))
        parameter: ShardedTensor = as_parameter(wrap(sharding, shard, stride), original)
        parameter.lineage.of_parameter = True
        share_hooks(original, parameter)
        return parameter


def with_strides_of(template: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if values.stride() == template.stride():
        return values
    return template.new_empty_strided(template.shape, template.stride()).copy_(values)


def write_buffer(buffer: torch.Tensor, values: torch.Tensor) -> None:
    """Copy into a buffer, which may be an expanded tensor whose elements share memory."""
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in buffer.stride())
    buffer.data[once].copy_(values[once])


def _from_rank_0(group: Group, device: torch.device, name: str, original: torch.Tensor) -> torch.Tensor:
    if group.member == 0:
        full = original.detach().to(device).contiguous()
    else:
        full = torch.empty(original.shape, dtype=original.dtype, device=device)
    broadcast(group, f"the broadcast of rank 0's {name}", full, root=0)
    return full


def _filled(tensor: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    if values is not None:
        return tensor.copy_(values)
    # NaN, so that filling only a part cannot go unnoticed.
    return tensor.fill_(float("nan") if tensor.is_floating_point() else 0)
