"""One rank of a job of any size, in this process. Its NCCL is torch's own, over the stand-in."""

import contextlib
import functools
import os
import re
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import debug
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend "fake")

from shardfx.runtime.cluster import consistency
from shardfx.runtime.cluster.connections import Connections
from tests.cuda.calls import logged

GPUS = 8
_UUID = re.compile(rb"\w{8}(-\w{4}){3}-\w{12}")


def _new_group(ranks=None, *, backend, gloo, real=dist.new_group, **options):
    if backend == "nccl":
        # NCCL's unique ids, which other ranks would publish. torch 2.16 may wait for them in `new_group`.
        name, roots = dist.get_pg_count(), range(dist.get_world_size() // 128 + 1)
        keys = [f"{name}/nccl_storekey_0{suffix}" for suffix in ("", *(f"_{root}" for root in roots))]
        keys += ["0", "0:1", *(f"UniqueNCCLID:{root}" for root in roots)]  # before 2.16
        for key in keys:
            dist.group.WORLD.get_group_store().set(f"{name}//cuda//{key}", bytes(128))
    return real(ranks, backend=gloo if backend == "gloo" else backend, **options)


def _echo(group, activity, payload, slot_bytes=0):
    """Every rank says what this one says, but about a GPU of its own."""
    return [_UUID.sub(b"GPU %d" % rank, payload) for rank in group.ranks]


@contextlib.contextmanager
def one_rank_of(size, rank=0, real_gloo=False):
    """Inside, `shardfx.compile` and all calls act as on `rank`, with peers that agree and send nothing."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank % GPUS), LOCAL_WORLD_SIZE=str(min(size, GPUS))),
        mock.patch.object(
            dist,
            "new_group",
            functools.partial(_new_group, gloo="gloo" if real_gloo else "fake"),
        ),
        mock.patch.object(consistency, "gather_bytes", _echo),
        mock.patch.object(consistency, "_sum", lambda *arguments: 1),  # so that the ranks gather
    ):
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
        try:
            yield
        finally:
            if Connections.current:
                Connections.current.close()
            dist.destroy_process_group()
            debug._clear_sharding_prop_cache()


def steady_step(sharded, batch, warm_up=2):
    """The calls of a whole training step, once libraries have set themselves up."""
    optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
    for _ in range(warm_up + 1):
        with logged() as calls:
            sharded.forward_backward(**batch)
            sharded.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
    return calls
