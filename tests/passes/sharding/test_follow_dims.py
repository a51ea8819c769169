import warnings

import pytest
import torch
from torch import nn

from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.spec import parse
from shardfx.frontend import Compiler
from tests.support.models import build
from tests.support.simulated import CPU
from tests.support.specs import DP


def warnings_of(model, loss, example, rows):
    spec = parse(f"mesh dp={len(rows or [0, 0])}\n{DP}")
    compiler = Compiler(model, spec, loss=loss, world_size=None, device=CPU)
    with warnings.catch_warnings(record=True, action="always", category=ShardfxWarning) as caught:
        compiler.compile("train", (), example, rows and dict.fromkeys(example, rows))
    return [str(it.message) for it in caught if "cuts the batch" in str(it.message)]


def preference(pair):
    def loss(model, x):
        chosen, rejected = pair(model(x).squeeze(1))
        return -nn.functional.logsigmoid(chosen - rejected).mean()

    return loss


HALVES = {
    "chunk": lambda scores: scores.chunk(2),
    "slices": lambda scores: (scores[: len(scores) // 2], scores[len(scores) // 2 :]),
    "unbind": lambda scores: scores.view(2, -1).unbind(),
    "select": lambda scores: (scores.view(2, -1)[0], scores.view(2, -1)[1]),
}
NEIGHBOURS = {
    "steps": lambda scores: (scores[::2], scores[1::2]),
    "view": lambda scores: scores.view(-1, 2).unbind(1),
    "joined before": lambda scores: torch.cat([scores, -scores]).chunk(2),
}


@pytest.mark.parametrize("rows", [(4, 4), (2, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("name", [*HALVES, *NEIGHBOURS])
def test_pairing_the_halves_of_the_ranks_rows_is_warned_of_with_its_line(name, rows):
    pair = (HALVES | NEIGHBOURS)[name]
    found = warnings_of(nn.Linear(3, 1), preference(pair), {"x": torch.randn(8, 3)}, rows)
    assert len(found) == (name in HALVES)
    assert all(f"{__file__}:{pair.__code__.co_firstlineno}" in text for text in found)


def test_a_whole_batch_may_be_cut_anywhere():
    assert not warnings_of(nn.Linear(3, 1), preference(HALVES["chunk"]), {"x": torch.randn(8, 3)}, None)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5"])
def test_common_models_give_no_warning(name):
    model, example, loss = build(name)
    assert not warnings_of(model, loss, example, (3, 2))
