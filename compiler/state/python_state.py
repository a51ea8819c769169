"""The Python state that a step can read, at one moment."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.state.code import is_users, likeliest_line, names_in
from shardfx.compiler.state.summaries import TensorSummary, is_cache, is_scalar, tensor_summary
from shardfx.compiler.state.walker import Walk
from shardfx.compiler.torch_private import without_torch_function


class State:
    """The values at the places of a walk. Reading them again is far quicker than walking."""

    def __init__(self, model: nn.Module, loss: Any, inputs: dict[str, object]) -> None:
        self.model, self.loss, self.inputs = model, loss, inputs
        with without_torch_function():
            walk = self.walk = Walk(model, loss, inputs)
        self.values, self.summaries = walk.values, walk.summaries
        self._reads = [place.read for place in walk.places.values()]
        self._structures = list(map(operator.call, walk.structure_guards))
        self._tensors = [
            path for path, summary in self.summaries.items() if isinstance(summary, TensorSummary)
        ]

    def now(self) -> State:
        """Return the current state, which is `self` if nothing has changed."""
        walk = self.walk
        if list(map(operator.call, walk.structure_guards)) != self._structures:
            return State(self.model, self.loss, self.inputs)
        rebound = map(operator.is_not, map(operator.call, self._reads), self.values.values())
        values = {path: walk.places[path].read() for path in itertools.compress(walk.places, rebound)}
        summaries: dict[str, Hashable] = {path: read() for path, read in walk.value_guards.items()}
        for path, value in values.items():
            old = self.values[path]
            if is_scalar(old) and is_scalar(value):
                summaries[path] = repr(value)
            elif not self._is_lone_tensor(path, value, values):
                return State(self.model, self.loss, self.inputs)
        with without_torch_function():
            tensors = (values[path] if path in values else self.values[path] for path in self._tensors)
            if any(map(operator.ne, map(tensor_summary, tensors), map(self.summaries.get, self._tensors))):
                return State(self.model, self.loss, self.inputs)
        summaries = {path: summary for path, summary in summaries.items() if summary != self.summaries[path]}
        if not values and not summaries:
            return self
        state = copy.copy(self)
        state.values = self.values | values
        state.summaries = self.summaries | summaries if summaries else self.summaries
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

    def tensor(self, path: str) -> Any:
        """Return the tensor at `path`, which may end in `.grad`, though the walk skips gradients."""
        if path in self.values or not path.endswith(".grad"):
            return self.values.get(path)
        return getattr(self.values.get(path.removesuffix(".grad")), "grad", None)

    @functools.cached_property
    def container_ids(self) -> set[int]:
        return {id(container) for group, _, _ in self.walk.containers for container in group}

    @functools.cached_property
    def _flag_paths(self) -> list[str]:
        return [
            path
            for path in self.summaries
            if path.startswith("input ") or path.rpartition(".")[2] == "training"
        ]

    def flags(self) -> dict[str, str]:
        """The modes, what is frozen, and the arguments, as text that is equal across processes that agree."""
        tensors: Any = ((path, self.summaries[path]) for path in self._tensors)
        frozen = {
            f"{path}.requires_grad": str(summary.requires_grad)
            for path, summary in tensors
            if self._is_own(path)
        }
        shown = (path for path in self._flag_paths if path.startswith("input ") or self._is_own(path))
        return frozen | {path: str(self.summaries[path]) for path in shown if "._" not in path}

    def _is_own(self, path: str) -> bool:
        """Whether `path` is a parameter, a buffer or the mode of one of the model's modules."""
        place = self.walk.places.get(path)
        if place is None or id(place.owner) not in self.walk.modules:
            return False
        return place.key == "training" or place.table is not vars(place.owner)

    def describe(self) -> dict[str, str]:
        """The public numbers and flags, to show when ranks turn out to differ."""
        return {
            path: str(self.summaries[path])
            for path, value in self.values.items()
            if isinstance(value, int | float) and not path.rpartition(".")[2].startswith("_")
        }

    def unnamed_root(self, path: str) -> str | None:
        """The innermost attribute or key on the way to `path` that no code names."""
        return next(filter(self.walk.unnamed.__contains__, prefixes(path)), None)

    def changes(self, before: State) -> list[str]:
        """What a run of the step has changed since `before`, other than by replacing a tensor."""
        return [
            path
            for path in differences(before.summaries, self.summaries)
            if not (isinstance(before.values.get(path), Tensor) and isinstance(self.values.get(path), Tensor))
            and not is_cache(self.values.get(path))
            and not self._is_another_threads(path)
        ]

    def _is_another_threads(self, path: str) -> bool:
        """True if no visited bytecode names this attribute, so that the step cannot have set it."""
        places = (self.walk.places[prefix] for prefix in prefixes(path) if prefix in self.walk.unnamed)
        return any(
            not place.scope.owned
            and place.table is not place.owner
            and is_users(type(place.owner).__module__)
            for place in places
        )

    def replaced(self, before: State) -> list[str]:
        return [
            path
            for path, value in self.values.items()
            if isinstance(value, Tensor) and before.values.get(path) is not value
        ]

    def draws(self, unnamed: bool) -> dict[str, bytes]:
        """The states of the random generators. Other threads draw from the global ones too."""
        reads: dict[str, Any] = {}
        if unnamed or any("random" in names_in(code) for code in self.walk.codes):
            reads["Python's random"] = random.getstate
            if "numpy.random" in sys.modules:
                reads["numpy's random"] = sys.modules["numpy.random"].get_state
        own = {
            path: read for path, read in self.walk.generators.items() if not self._is_another_threads(path)
        }
        return {path: pickle.dumps(read()) for path, read in (reads | own).items()}

    def save_generators(self) -> Callable[[], None]:
        """Return a function that puts Python's and numpy's generators back into their present states."""
        numpy, own = sys.modules.get("numpy.random"), self.walk.generators
        states = [(self.values[path], read()) for path, read in own.items()] + [(random, random.getstate())]
        states += [(numpy, numpy.get_state(legacy=False))] if numpy else []

        def rewind() -> None:
            for generator, state in states:
                if hasattr(generator, "bit_generator") and generator is not numpy:
                    generator.bit_generator.state = state
                else:
                    (getattr(generator, "setstate", None) or generator.set_state)(state)

        return rewind

    def origin(self, path: str) -> Origin:
        """The line that most likely changes `path`, by the names in the code."""
        codes = self.walk.codes
        for part in prefixes(path):
            place = self.walk.places.get(part)
            name = str(place.key) if place else part.rpartition(" ")[2].rpartition(".")[2]
            if mention := likeliest_line(codes, name):
                module = place.scope.module if place else codes[mention[0]]
                return Origin(
                    modules=(module,) if module else (), file=mention[0].co_filename, line=mention[1]
                )
        return Origin()


def differences(old: Mapping[str, Hashable], new: Mapping[str, Hashable]) -> list[str]:
    if old is new:
        return []
    changed = list(itertools.compress(new, map(operator.ne, map(old.get, new), new.values())))
    return changed + list(itertools.filterfalse(new.__contains__, old))


def prefixes(path: str) -> list[str]:
    """Return `path` and each of its dotted prefixes, the longest first."""
    return list(itertools.accumulate(path.split("."), lambda head, key: f"{head}.{key}"))[::-1]
