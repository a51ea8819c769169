import pytest
import torch
from torch import nn

from shardfx.compiler.errors import CompileError
from tests.support.models import build
from tests.support.simulated import compiler_for
from tests.support.specs import DP


def refusal(model, loss, example, rows, per_rank=None):
    compiler = compiler_for(model, f"mesh dp={len(rows or [0, 0])}\n{DP}", loss=loss, per_rank=per_rank)
    try:
        compiler.partition(compiler.bind("train", (), example), rows and dict.fromkeys(example, rows))
    except CompileError as error:
        return str(error)
    return ""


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
    "flip": lambda scores: (scores, scores.flip(0)),
    "roll": lambda scores: (scores, scores.roll(1, 0)),
}
NEIGHBOURS = {
    "steps": lambda scores: (scores[::2], scores[1::2]),
    "view": lambda scores: scores.view(-1, 2).unbind(1),
    "joined before": lambda scores: torch.cat([scores, -scores]).chunk(2),
}


@pytest.mark.parametrize("rows", [(4, 4), (2, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("name", [*HALVES, *NEIGHBOURS])
def test_pairing_rows_by_position_is_refused_with_the_line_and_both_choices(name, rows):
    pair = (HALVES | NEIGHBOURS)[name]
    text = refusal(nn.Linear(3, 1), preference(pair), {"x": torch.randn(8, 3)}, rows)
    expected = (f"{__file__}:{pair.__code__.co_firstlineno}", "per_rank=True", "per_rank=False")
    assert all(part in text for part in expected) if name in HALVES else not text


@pytest.mark.parametrize(
    ("pick", "is_refused"),
    [
        (lambda h, index: h[index], True),
        (lambda h, index: h.index_select(0, index), True),
        (lambda h, index: h.index_add(0, index, h), True),
        (lambda h, index: h.gather(0, index[:, None]), True),
        (lambda h, index: h.gather(1, index[:, None]), False),
        (lambda h, index: h[torch.arange(len(h)), index], False),
    ],
)
def test_indexing_rows_by_an_input_is_refused(pick, is_refused):
    example = {"x": torch.randn(8, 3), "index": torch.zeros(8, dtype=torch.int64)}
    text = refusal(nn.Linear(3, 2), lambda model, x, index: pick(model(x), index).sum(), example, (4, 4))
    assert ("positions of samples" in text) if is_refused else not text


@pytest.mark.parametrize(("rows", "per_rank"), [(None, None), ((4, 4), False)])
def test_a_batch_that_is_meant_to_be_global_may_be_cut_anywhere(rows, per_rank):
    assert not refusal(nn.Linear(3, 1), preference(HALVES["chunk"]), {"x": torch.randn(8, 3)}, rows, per_rank)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5"])
def test_common_models_are_not_refused(name):
    model, example, loss = build(name)
    assert not refusal(model, loss, example, (3, 2))
