"""Checks that go wrong in each way that `make gpu-check` must survive. New processes import them by name."""

import time

import torch.distributed as dist


def wrong(run):
    run.expect(dist.get_rank() == 0, "wrong on rank 1")


def raises(run):
    if dist.get_rank() == 1:
        raise ValueError("on rank 1")
    time.sleep(60)


def hangs(run):
    time.sleep(60)


def right(run):
    run.expect(run.folder.is_dir(), "there is no folder")
