"""Tracing leaves the user's globals to the user, and keeps none of its own tensors in them."""

import functools
import sys
import threading
import warnings

import pytest
import torch

from shardfx.compiler.errors import CompileError
from shardfx.compiler.state.python_state import State
from tests.support.traces import assert_matches_eager, custom, trace

LEVEL = 1
TABLE, LENGTH = None, 0


def test_another_threads_update_during_a_trace_is_kept(monkeypatch):
    monkeypatch.setitem(globals(), "LEVEL", 1)

    def forward(self, x):
        thread = threading.Thread(target=functools.partial(setattr, sys.modules[__name__], "LEVEL", 2))
        thread.start()
        thread.join()
        return self.a(x) * (LEVEL > 0)

    trace(*custom(forward))
    assert LEVEL == 2


def test_a_cache_of_python_values_is_not_cleared():
    scale = functools.cache(lambda size: size**-0.5)
    scale(3)
    trace(*custom(lambda self, x: self.a(x) * scale(len(x))))
    assert scale.cache_info().currsize == 2


def test_a_global_cache_is_emptied_together_with_its_length():
    def forward(self, x):
        global TABLE, LENGTH
        if len(x) > LENGTH:
            TABLE, LENGTH = torch.arange(6) / len(x), len(x)
        return self.a(x) * TABLE

    model, example = custom(forward)
    trace(model, example)
    assert (TABLE, LENGTH) == (None, 0)
    assert_matches_eager(model, example)


def test_a_scheduler_that_the_step_advances_is_refused():
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 5)

    def forward(self, x):
        schedule.step()
        return self.a(x)

    with pytest.raises(CompileError, match=r"changes schedule .* on every call"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trace(*custom(forward))


def test_a_debuggers_trace_function_sees_the_whole_of_a_refused_call():
    def forward(self, x):
        seen.add(sys.gettrace())
        self.calls = getattr(self, "calls", 0) + 1
        return self.a(x)

    seen, previous = set(), sys.gettrace()
    with pytest.raises(CompileError, match="changes calls on every call"):
        trace(*custom(forward))
    assert seen == {previous}


def test_a_dict_that_loads_its_values_as_they_are_read_is_not_read():
    class Lazy(dict):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(["heavy"])

        def items(self):
            raise ImportError("heavy is not installed")

    registry = Lazy()
    assert_matches_eager(*custom(lambda self, x: (self.a(x) * len(registry)).sum()))


def test_a_dict_that_keeps_its_values_in_a_field_is_watched_there():
    class Settings(dict):
        def __len__(self):
            return 1

        def __getitem__(self, key):
            return self.weight

    settings = Settings()
    settings.weight = 1.0
    model, _ = custom(lambda self, x: (self.a(x) * settings["weight"]).sum())
    before = State(model, None, {})
    settings.weight = 2.0
    assert before.now().changes(before)
