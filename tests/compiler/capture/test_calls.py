"""Arguments get their names, and the signature or the state changes when the trace could."""

import copy
import dataclasses
import functools
from collections import UserDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from shardfx.compiler.capture import bind, signature
from shardfx.compiler.state.python_state import State, differences
from shardfx.compiler.state.summaries import describe_change

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    ids: torch.Tensor
    scale: float


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.config, self.table, self.missing = SimpleNamespace(sizes=[1, 2]), torch.ones(2), float("nan")

    def forward(self, batch, *xs, **extra):
        raise NotImplementedError


def test_leaves_are_named_and_put_back():
    x = torch.ones(2)
    args = (Batch(x, 0.5), [x, None], Pair(x, 1))
    call = bind(Model(), None, "train", args, {"words": UserDict(mask=x), "box": SimpleNamespace(y=x)})
    assert list(call.tensors) == ["batch.ids", "xs.0.0", "xs.1.left", "words.mask", "box.y"]
    assert call.values["batch.scale"] == 0.5
    replaced = call.with_tensors(dict.fromkeys(call.tensors, 7))
    assert replaced.arguments() == (
        (Batch(7, 0.5), [7, None], Pair(7, 1)),
        {"words": UserDict(mask=7), "box": SimpleNamespace(y=7)},
    )


def test_names_come_from_the_loss_unless_the_model_is_called_alone():
    def names(mode):
        return list(bind(Model(), lambda model, ids: None, mode, (torch.ones(1),), {}).values)

    assert (names("train"), names("forward")) == (["ids"], ["batch"])


def signed(model, batch=None, **kwargs):
    return signature(bind(model, None, "train", (torch.ones(3) if batch is None else batch,), kwargs))


def changes(before):
    old, new = before.summaries, before.now().summaries
    return [describe_change(path, old.get(path), new.get(path)) for path in differences(old, new)]


CHANGES = {
    "norm.training changed from True to False": lambda model: model.norm.eval(),
    "norm.eps changed from 1e-05 to 0.1": lambda model: setattr(model.norm, "eps", 0.1),
    "config.sizes changed from a list of 2 to a list of 3": lambda model: model.config.sizes.append(3),
    "layer.bias.requires_grad changed from True to False": lambda model: model.layer.bias.requires_grad_(
        False
    ),
    "table changed from float32[2] to float32[1, 2]": lambda model: model.table.unsqueeze_(0),
    "layer.forward_hooks.0 changed from absent to print": lambda model: model.layer.register_forward_hook(
        print
    ),
    "norm.running_mean changed from float32[2] to float32[3]": lambda model: setattr(
        model.norm, "running_mean", torch.ones(3)
    ),
}


@pytest.mark.parametrize("text", CHANGES)
def test_a_change_to_the_model_is_seen_and_named(text):
    model = Model()
    before = State(model, None, {})
    assert before.now() is before
    CHANGES[text](model)
    assert changes(before)[0] == text


WEIGHTS = {"beta": 1.0, "unread": 0}


class Trainer:
    scale = 1.0

    def __init__(self):
        self.beta, self.step, self.criterion = 1.0, 0, nn.CrossEntropyLoss()

    def weight(self):
        return self.beta * self.scale * WEIGHTS["beta"]

    def __call__(self, model, batch):
        return self.criterion(model(batch), batch) * self.weight()


@pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: it.__call__, functools.partial, lambda it: lambda *args: it(*args)]
)
def test_a_change_to_what_the_loss_reads_is_seen_and_any_other_is_marked(wrap, monkeypatch):
    model, trainer = Model(), Trainer()
    loss = wrap(trainer)

    before = State(model, loss, {})
    trainer.step += 1
    monkeypatch.setitem(WEIGHTS, "unread", 1)
    unread = differences(before.summaries, before.now().summaries)
    assert len(unread) == 2 and all(map(before.unnamed_root, unread))
    for change in (
        lambda: setattr(trainer, "beta", 0.5),
        lambda: setattr(trainer.criterion, "label_smoothing", 0.5),
        lambda: monkeypatch.setattr(Trainer, "scale", 0.5),
        lambda: monkeypatch.setitem(WEIGHTS, "beta", 0.5),
    ):
        before = before.now()
        change()
        (text,) = changes(before)
        assert text.endswith("to 0.5") and not before.unnamed_root(text.partition(" changed")[0])


def test_a_change_to_the_call_is_seen_and_named():
    model = Model()
    assert signed(model, torch.ones(4)).changes(signed(model)) == [
        "input batch changed from float32[3] to float32[4]"
    ]
    assert State(model, None, {"flag": 1}).summaries != State(model, None, {"flag": 1.0}).summaries
    assert signed(model, [torch.ones(1)]) != signed(model, (torch.ones(1),))
    with torch.autocast("cpu"):
        inside = signed(model)
    assert inside != signed(model)


def test_training_and_keyword_order_change_nothing():
    model = Model()
    model.rnn = nn.LSTM(2, 2)
    before, state = signed(model, a=1, b=2), State(model, None, {})
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.add_(1)
    after = signed(model, torch.zeros(3), b=2, a=1)
    assert after == before and hash(after) == hash(before) and state.now() is state


def test_descriptions_hold_no_addresses():
    model = Model()
    model.activation = lambda x: x
    first, second = (State(it, None, {"option": object()}) for it in (model, copy.deepcopy(model)))
    assert first.flags() | first.describe() == second.flags() | second.describe()
