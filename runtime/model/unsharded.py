"""Give temporary access to a sharded model with full, plain tensors as its parameters."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.tensor_classes import class_of, is_packed
from shardfx.compiler.torch_private import module_tables, share_hooks
from shardfx.runtime.model.gather import check_rank
from shardfx.runtime.model.members import buffers_of, parameters_of
from shardfx.runtime.model.optimizers import mark_replaced
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.runtime.model.tensor import as_parameter

_END = "the end of unsharded"


@contextlib.contextmanager
def unsharded(
    shards: Shards, rank: int | None, write_back: bool, compile_again: Callable[[], None]
) -> Iterator[Any]:
    """Yield the model with full parameters. If the block changes its structure, call `compile_again`."""
    world, model = shards.world, shards.model
    with world.consistency_check(f"unsharded(rank={rank}, write_back={bool(write_back)})") as check:
        check_rank(rank, world.size)
        shards.check_before_gathering(check)
        if write_back:
            shards.lone_copies.compare(check)
    wanted, full_tensors = rank in (None, world.rank), {}
    # Tensors made in inference mode could not be edited or trained outside it.
    with torch.inference_mode(False):
        for name, parameter in shards.parameters.items():
            full = parameter.sharding.gather(shards.local(name), parameter.stride())
            if wanted:
                full_tensors[name] = as_parameter(full, parameter)
                if is_packed(parameter):  # libraries know a quantized weight by its class
                    full_tensors[name].__class__ = class_of(parameter) or nn.Parameter
    tables = [(table, dict(table)) for module in model.modules() for table in module_tables(vars(module))]
    for name, full in full_tensors.items():
        shards.members[name].set(full)
    shards.is_unsharded = True
    try:
        if not write_back:
            # A copy, so that what the block does to modules and buffers does not outlast it either.
            yield _copy(model, full_tensors) if wanted else None
            return
        structure = _structure(model)
        try:
            yield model if wanted else None
        except Exception:
            with world.consistency_check(_END):
                raise
        with world.consistency_check(_END) as check:
            check.payload = _structure(model) != structure
        if not any(check.payloads):
            _write_back(shards, rank or 0)
            tables.clear()
        elif rank is None:
            for name, edited in model.named_parameters():
                if name in shards.parameters:
                    share_hooks(shards.parameters[name], edited)
            compile_again()
            mark_replaced(shards.parameters.values())
            tables.clear()
        else:
            raise RunError(
                f"Rank {rank} alone added, removed or resized parameters or buffers, so nothing was "
                "written back. Leave `rank` out, so that every rank makes the change."
            )
    finally:
        shards.is_unsharded = False
        for table, entries in tables:
            table.clear()
            table.update(entries)


def _copy(model: nn.Module, full_tensors: dict[str, nn.Parameter]) -> nn.Module:
    try:
        return copy.deepcopy(model, {id(full): full for full in full_tensors.values()})
    except (TypeError, RuntimeError) as error:
        raise RunError(
            f"unsharded cannot copy the model: {error}. With write_back=True it gives the model itself."
        ) from error


def _structure(model: nn.Module) -> list[object]:
    members = (*parameters_of(model).values(), *buffers_of(model).values())
    layouts = [
        (member.names, [id(table) for table, _ in member.slots], member.get().shape, member.get().dtype)
        for member in members
    ]
    return [*layouts, *model.named_modules()]


@torch.no_grad()
def _write_back(shards: Shards, root: int) -> None:
    """Copy the values of rank `root` to all shards, since each rank may have drawn other random values."""
    world, axes, buffers = shards.world, shards.mesh.axes, buffers_of(shards.model)
    with world.consistency_check(_END) as check:
        check.payload = [member.get().requires_grad for member in shards.members.values()]
    for parameter, trainable in zip(shards.parameters.values(), check.payloads[root], strict=True):
        parameter.requires_grad_(trainable)
    world.host_link.synchronize()
    with world.abort_on_error(_END):
        for name, member in (shards.members | buffers).items():
            edited = member.get()
            full = torch.empty(edited.shape, dtype=edited.dtype, device=world.device)
            if world.rank == root:
                full.copy_(edited)
            shards.grid.broadcast(axes, f"writing back {name}", full, root)
            if name in buffers:
                if edited.device != world.device:  # the block has moved the model
                    member.set(edited := edited.to(world.device))
                write_buffer(edited, full)
            else:
                shards.local(name).copy_(shards.parameters[name].sharding.local_view(full))
                torch.autograd.graph.increment_version(shards.parameters[name])
                shards.mark_filled([name])
                member.set(shards.parameters[name])
