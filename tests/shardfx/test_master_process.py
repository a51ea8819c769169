"""A whole DDP script with the habits of nanoGPT's, in which only the line that wraps the model changes."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardfx
from tests.support import ranks
from tests.support.habits import FSDP


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 11, False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, targets):
        logits = self.head(self.norm(self.embedding(tokens).cumsum(1)))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def script(wrap, path, compiles):
    """Train for three steps, after those that `path` holds. Return rank 0's evaluation losses."""
    is_master, first_step, losses = dist.get_rank() == 0, 0, []
    torch.manual_seed(dist.get_rank())
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    if os.path.exists(path):
        saved = torch.load(path)
        model.load_state_dict(
            {name.removeprefix("_orig_mod."): value for name, value in saved["model"].items()}
        )
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"] + 1
    model = wrap(torch.compile(model) if compiles else model)
    for step in range(first_step, first_step + 3):
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
        for is_last in (False, True):
            model.require_backward_grad_sync = is_last
            scaler.scale(model(*torch.randint(11, (2, 3, 5)))[1] / 2).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if is_master:
            with torch.no_grad():
                losses += [model.eval()(*torch.randint(11, (2, 3, 5)))[1].item() for _ in range(2)]
            model.train()
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, path)
    return losses


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_trains_evaluates_saves_and_resumes_as_under_ddp(compiles, tmp_path):
    port = functools.partial(shardfx.compile, spec=FSDP, local_inputs=True, autograd=True)
    for _ in range(2):
        losses = ranks.run(2, script, port, tmp_path / "ours.pt", compiles)
        expected = ranks.run(2, script, nn.parallel.DistributedDataParallel, tmp_path / "ddp.pt", False)
        assert losses[0] == pytest.approx(expected[0], rel=1e-5)
    ours, ddp = (torch.load(tmp_path / name) for name in ("ours.pt", "ddp.pt"))
    assert ours["step"] == 5
    assert_close((ours["model"], ours["optimizer"]["state"]), (ddp["model"], ddp["optimizer"]["state"]))
