"""What it costs to keep one's own loop: `autograd=True` beside `forward_backward`, and the two Trainers."""

from __future__ import annotations

import functools
import os
import queue
import tempfile
import threading
from typing import Any

import torch
import torch.distributed as dist
import transformers

import shardfx
from benchmarks import steps
from benchmarks.contestants import SPECS, Job, Size, Step, stepping, training
from benchmarks.launch import launch
from shardfx.integrations.transformers import Trainer


def own_loop(autograd: bool, job: Job) -> Step:
    sharded = shardfx.compile(
        job.model(), SPECS["fsdp"], device=job.device, local_inputs=True, autograd=autograd
    )
    batches = job.batches(own=True)
    if autograd:
        return training(sharded, sharded, batches)
    return stepping(sharded, lambda: sharded.forward_backward(**next(batches)))


def trainer(spec: str | None, job: Job) -> Step:
    """A Trainer owns its loop, so it runs in a thread that waits for its turn after each step."""
    turns, losses = threading.Semaphore(0), queue.Queue[Any]()

    class TakeTurns(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            losses.put(torch.tensor(logs["loss"]))
            turns.acquire()

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    rows = [{"input_ids": row, "labels": row} for row in next(job.batches())["input_ids"].cpu()]
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        use_cpu=job.device.type == "cpu",
        ddp_backend=dist.get_backend(),
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        per_device_train_batch_size=len(rows) // dist.get_world_size(),
        max_steps=10**6,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    kind = functools.partial(Trainer, spec=spec) if spec else transformers.Trainer
    made = kind(job.model(), arguments, train_dataset=rows * 100, callbacks=[TakeTurns()])
    made.remove_callback(transformers.PrinterCallback)

    def run() -> None:
        turns.acquire()
        try:
            made.train()
        except Exception as error:
            losses.put(error)

    def step() -> torch.Tensor:
        turns.release()
        if isinstance(loss := losses.get(), Exception):
            raise loss
        return loss

    threading.Thread(target=run, daemon=True).start()
    return step


# In each heat, the ratio is the first contestant's time over the second's.
HEATS = {
    "autograd": {
        "fsdp, forward_backward": functools.partial(own_loop, False),
        "fsdp, autograd=True": functools.partial(own_loop, True),
    },
    "trainer": {
        "stock Trainer, DDP": functools.partial(trainer, None),
        "shardfx Trainer, dp": functools.partial(trainer, SPECS["dp"]),
    },
}


def heat(device: torch.device, name: str, size: Size, rounds: int) -> dict:
    makers = {label: functools.partial(make, Job(size, device)) for label, make in HEATS[name].items()}
    return steps.take_turns(makers, device, rounds)


def measure(title: str, size: Size, rounds: int) -> None:
    steps.heading(title)
    for name, contestants in HEATS.items():
        steps.report(launch(2, "cpu", heat, name, size, rounds), list(contestants)[1:])
