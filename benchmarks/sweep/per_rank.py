"""One model on two real ranks in the per-rank view, each with another batch, against DDP's numbers."""

from __future__ import annotations

import copy
import multiprocessing
import os
import random
import re
import tempfile
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree as pytree

import shardfx
from benchmarks.sweep.judge import ROWS, Status, Subject, built, place_of
from benchmarks.sweep.suites import builders

_SPEC = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp"
_SECONDS = 120
_TOLERANCE = 1e-3  # of a tensor's largest value
_SERIOUS_FIRST = ("not built", "wrong", "refused", "crashed", "passed")


def judge(name: str) -> tuple[Status, str]:
    """Each model gets new processes, so that one which breaks a job leaves the others alone."""
    # Neither a pool of threads nor CUDA would survive the fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    try:
        subject = built(builders(name.partition("/")[0])[name])
    except Exception as error:
        return "not built", place_of(error)
    context = multiprocessing.get_context("fork")
    verdicts = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(rank, folder, subject, verdicts)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(2 * _SECONDS)
            process.kill()
    results = [("crashed", "a rank died or hung") if verdicts.empty() else verdicts.get() for _ in ranks]
    return min(results, key=lambda result: (_SERIOUS_FIRST.index(result[0]), not result[1]))


def _rank(rank: int, folder: str, subject: Subject, verdicts: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=_SECONDS), 2, rank)
    batch = (
        (subject.other or pytree.tree_map_only(torch.Tensor, _fewer_rows, subject.example))
        if rank
        else subject.example
    )
    _turn_off_dropout(subject.model)

    def step(model: nn.Module) -> torch.Tensor:
        torch.manual_seed(rank)
        random.seed(rank)
        (loss := subject.loss(model, **copy.deepcopy(batch))).backward()
        return loss.detach()

    status: Status = "not built"
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            expected = {"the loss": step(reference := copy.deepcopy(subject.model))}
            expected |= _mean_gradients(reference)
            status = "crashed"
            sharded = shardfx.compile(
                subject.model, _SPEC, per_rank=True, autograd=True, device="cpu", timeout=_SECONDS
            )
            actual = {"the loss": step(sharded)} | sharded.full_grads()
        shares = (re.search(r"([\d.]+)% of the forward", str(warning.message)) for warning in caught)
        compiled = 100 - next((float(share[1]) for share in shares if share), 0)
        wrong = _differing(actual, expected)
        verdict = (
            ("wrong", f"{wrong[0]} differs")
            if wrong
            else ("passed", f"{compiled:.0f}% compiled" * (not rank))
        )
    except Exception as error:
        verdict = ("refused" if isinstance(error, shardfx.CompileError) else status), place_of(error)
    verdicts.put(verdict)


def _fewer_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[1:] if tensor.shape[:1] == (ROWS,) else tensor


def _mean_gradients(model: nn.Module) -> dict[str, Any]:
    """DDP's arithmetic. The wrapper itself refuses some of these models, such as Reformer."""
    by_rank: list[Any] = [None, None]
    dist.all_gather_object(by_rank, {name: parameter.grad for name, parameter in model.named_parameters()})
    terms = {name: [each[name] for each in by_rank if each[name] is not None] for name in by_rank[0]}
    return {name: sum(gradients) / 2 if gradients else None for name, gradients in terms.items()}


def _differing(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    scales = {
        key: float(value.abs().max())
        for key, value in expected.items()
        if value is not None and value.numel()
    }
    floor = 1e-6 * max(scales.values())  # for gradients that are zero in theory
    return [
        key
        for key, value in expected.items()
        if (actual[key] is None) != (value is None)
        or (key in scales and not (actual[key] - value).abs().max() <= _TOLERANCE * scales[key] + floor)
    ]


def _turn_off_dropout(model: nn.Module) -> None:
    """Compiled code draws other masks than eager code does."""
    for module in model.modules():
        for owner in filter(None, (module, getattr(module, "config", None))):
            for key, value in list(getattr(owner, "__dict__", {}).items()):
                if isinstance(value, float) and ("drop" in key or key == "p"):
                    setattr(owner, key, 0.0)
