"""The Python state that a step can read, at one moment."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.capture.guards.code import likeliest_line
from shardfx.compiler.capture.guards.facts import ABSENT, TensorFacts, is_array, is_scalar, tensor_facts
from shardfx.compiler.capture.guards.walker import Place, Walk
from shardfx.compiler.capture.pytrees import flatten
from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.torch_private import FakeTensor, without_torch_function

_LARGEST_COPY_BYTES = 1 << 20


class State:
    """The values at the places of a walk. Reading them again is far quicker than walking."""

    def __init__(self, model: nn.Module, loss: object, inputs: Mapping[str, object]) -> None:
        self._roots = model, loss, inputs
        with without_torch_function():
            walk = self.walk = Walk(model, loss, inputs)
        self.values, self.facts = walk.values, walk.facts
        self._reads = [place.read for place in walk.places.values()]
        self._probed = list(map(operator.call, walk.probes))
        self._tensors = [path for path, fact in self.facts.items() if isinstance(fact, TensorFacts)]

    def now(self) -> State:
        """This very object if nothing has changed."""
        walk = self.walk
        if list(map(operator.call, walk.probes)) != self._probed:
            return State(*self._roots)
        rebound = map(operator.is_not, map(operator.call, self._reads), self.values.values())
        values = {path: walk.places[path].read() for path in itertools.compress(walk.places, rebound)}
        facts: dict[str, Hashable] = {path: read() for path, read in walk.gauges.items()}
        for path, value in values.items():
            old = self.values[path]
            if is_scalar(old) and is_scalar(value):
                facts[path] = repr(value)
            elif not self._is_lone_tensor(path, value, values):
                return State(*self._roots)
        with without_torch_function():
            tensors = (values[path] if path in values else self.values[path] for path in self._tensors)
            if any(map(operator.ne, map(tensor_facts, tensors), map(self.facts.get, self._tensors))):
                return State(*self._roots)
        facts = {path: fact for path, fact in facts.items() if fact != self.facts[path]}
        if not values and not facts:
            return self
        state = copy.copy(self)
        state.values, state.facts = self.values | values, self.facts | facts if facts else self.facts
        return state

    def _is_lone_tensor(self, path: str, value: object, new: Mapping[str, object]) -> bool:
        """Whether one tensor has replaced another, and neither is at a second place."""
        if not isinstance(value, Tensor) or not isinstance(self.values[path], Tensor):
            return False
        others = (new.get(other, self.values[other]) for other in self._tensors if other != path)
        return path not in self.walk.entangled and id(value) not in map(id, others)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: self.values[path] for path in self._tensors}

    def changes(self, before: State) -> list[str]:
        """What differs from `before`, other than a tensor that another has replaced."""
        paths = differences(before.facts, self.facts)
        swapped = (it for it in paths if all(isinstance(s.values.get(it), Tensor) for s in (before, self)))
        # A cache counts its misses, and the path that comes first for an object is an accident.
        skipped = {*swapped, *(path for path in paths if _is_cache(self.values.get(path)))}
        return [path for path in paths if path not in skipped]

    def replaced(self, before: State) -> list[str]:
        return [
            path
            for path, value in self.values.items()
            if isinstance(value, Tensor) and before.values.get(path) is not value
        ]

    def draws(self) -> dict[str, bytes]:
        """The states of Python's and numpy's random generators."""
        reads = {"Python's random": random.getstate}
        if "numpy.random" in sys.modules:
            reads["numpy's random"] = sys.modules["numpy.random"].get_state
        return {path: pickle.dumps(read()) for path, read in (reads | self.walk.generators).items()}

    def origin(self, path: str) -> Origin:
        """The line that most likely changes `path`, by the names in the code."""
        codes = self.walk.codes
        for part in prefixes(path):
            place = self.walk.places.get(part)
            word = str(place.key) if place else part.rpartition(" ")[2].rpartition(".")[2]
            if found := likeliest_line(codes, word):
                module = place.scope.module if place else codes[found[0]]
                return Origin(modules=(module,) if module else (), file=found[0].co_filename, line=found[1])
        return Origin()


def differences(old: Mapping[str, Hashable], new: Mapping[str, Hashable]) -> list[str]:
    if old is new:
        return []
    changed = list(itertools.compress(new, map(operator.ne, map(old.get, new), new.values())))
    return changed + list(itertools.filterfalse(new.__contains__, old))


def prefixes(path: str) -> list[str]:
    """`path` and those that lead to it, the longest first."""
    return list(itertools.accumulate(path.split("."), lambda head, key: f"{head}.{key}"))[::-1]


def _is_cache(value: object) -> bool:
    return hasattr(type(value), "cache_info")


def _holds_stand_in(value: object) -> bool:
    if not _is_cache(value):
        return isinstance(value, FakeTensor)
    # The only way into a functools cache.
    entries = [it for it in gc.get_referents(value) if not isinstance(it, types.FunctionType)]
    leaves: dict[str, object] = {}
    flatten(entries, "cache", leaves)
    return any(isinstance(leaf, FakeTensor) for leaf in leaves.values())


class Snapshot:
    """Puts back what a run of the user's code changes in modules and inputs."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._contents = [
            (container, scope.owned, _contents(container))
            for container, scope in state.walk.containers
            if not _is_cache(container) and getattr(container, "nbytes", 0) <= _LARGEST_COPY_BYTES
        ]

    def restore(self) -> None:
        for container, owned, contents in self._contents:
            if owned:
                _refill(container, contents)
        self._take_back_stand_ins()

    def _take_back_stand_ins(self) -> None:
        """Globals stay as the code left them, unless it put tensors of the trace there."""
        before, after = self.state, self.state.now()
        changed = [
            path for path, value in after.values.items() if value is not before.values.get(path, ABSENT)
        ]
        for path in differences(before.facts, after.facts):
            if _is_cache(cache := after.values.get(path)) and _holds_stand_in(cache):
                cache.cache_clear()  # type: ignore[union-attr]
        if any(isinstance(after.values[path], FakeTensor) for path in changed):
            for container, _, contents in self._contents:
                _refill(container, contents)
            for path in changed:
                _rebind(after.walk.places[path], before.values.get(path, ABSENT), path in before.values)


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container.items())
    return container.copy() if is_array(container) else list(container)


def _refill(container: Any, contents: Any) -> None:
    if is_array(container):
        if container.tobytes() != contents.tobytes():
            container[...] = contents
    elif container or contents:
        now, before = ([*x, *x.values()] if isinstance(x, dict) else list(x) for x in (container, contents))
        if len(now) != len(before) or any(map(operator.is_not, now, before)):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _rebind(place: Place, value: object, existed: bool) -> None:
    """Set a variable, or an attribute of a class, a function or a Python module."""
    if isinstance(place.table, types.CellType):
        if existed and value is not ABSENT:
            place.table.cell_contents = value
    elif isinstance(place.owner, type | types.FunctionType | types.ModuleType) and place.table is not None:
        put = (
            functools.partial(setattr, place.owner)
            if isinstance(place.owner, type)
            else place.table.__setitem__
        )
        if existed and value is not ABSENT:
            put(place.key, value)
        elif isinstance(place.read(), FakeTensor):
            (functools.partial(delattr, place.owner) if isinstance(place.owner, type) else place.table.pop)(
                place.key
            )
