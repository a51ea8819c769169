"""Process groups, and the arguments of c10d's ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import AllgatherOptions as AllgatherOptions


def process_groups() -> list[Any]:
    """Return the process groups that this rank belongs to."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_begun(group: Any) -> int:
    """How many operations this rank has started on a process group. Not every backend counts them."""
    count = 0
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


# torch 2.16 has a new NCCL backend. It connects when a group is made, on a GPU that it guesses from the rank,
# and launches each tensor of a coalesced collective separately.
NEW_NCCL_BACKEND = torch.__version__ >= "2.16.0.dev0"


def lazy_nccl_options() -> Any:
    """The `pg_options` with which NCCL connects only at a group's first operation."""
    if not NEW_NCCL_BACKEND:
        return None
    options: Any = torch.distributed.ProcessGroupNCCL.Options()
    options.lazy_init = True
    return options


def set_nccl_device(group: Any, device: torch.device) -> None:
    """Choose the GPU of a lazy NCCL group, unless it has connected. The old backend takes the tensor's."""
    if NEW_NCCL_BACKEND and not (backend := group._get_backend(device))._get_sequence_number_for_group():
        backend.bound_device_id = device


def nccl_has_failed(group: Any) -> bool:
    """Whether an NCCL group has timed out, lost a peer or been aborted."""
    return bool(group._get_backend(torch.device("cuda")).get_error().name != "SUCCESS")


class _FirstToEnd(NamedTuple):
    shutdown: Callable[[], None]
    abort: Callable[[], None]


def before_groups_end(callback: Callable[[], None]) -> None:
    """Have the next `destroy_process_group()` call `callback` first. It ends groups by name, last first."""
    names: Any = torch.distributed.distributed_c10d._world.pg_names
    names[_FirstToEnd(callback, callback)] = "~"


def group_members(group: Any) -> tuple[tuple[int, ...], int]:
    """The ranks of a process group as a c10d op gets it, and this process's index among them."""
    dist = torch.distributed
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type, attr-defined]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return tuple(dist.get_process_group_ranks(group)), group.rank()


def reduce_op_name(op: Any) -> str:
    """Like "sum", for a reduction as a c10d op gets it."""
    return op if isinstance(op, str) else torch.distributed.ReduceOp.RedOpType(op.op()).name.lower()


def finished_work() -> Any:
    """What a c10d op returns for the caller to wait on."""
    return torch._C._distributed_c10d.FakeWork().boxed()
