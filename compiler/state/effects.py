"""What a step's Python code does to Python state: undone after tracing, and done again after each step."""

from __future__ import annotations

import gc
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.pytrees import flatten, unflatten
from shardfx.compiler.state.places import Location, Scope
from shardfx.compiler.state.python_state import State, differences
from shardfx.compiler.state.summaries import ABSENT, Substitute, is_array, is_cache
from shardfx.compiler.torch_private import FakeTensor, module_tables, without_torch_function

_LARGEST_COPY_BYTES = 1 << 20


class DroppedActivation(Tensor):
    """Replaces an activation that the model stored. It has the same shape, and raises if it is read."""

    path: str

    @staticmethod
    def like(fake: Tensor, path: str) -> DroppedActivation:
        shape = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
        dropped = torch.zeros((), dtype=fake.dtype, device="cpu").expand(shape).as_subclass(DroppedActivation)
        dropped.path = path
        return dropped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves: dict[str, object] = {}
        flatten((args, kwargs), "", leaves)
        dropped = next(leaf for leaf in leaves.values() if isinstance(leaf, DroppedActivation))
        if func is Tensor.__repr__:
            return f"<{dropped.path}, which the compiled step does not keep>"
        if func is Tensor.__deepcopy__:
            return dropped
        with without_torch_function():
            if func.__name__ in ("__get__", "size", "dim", "numel", "__len__", "__hash__", "__reduce_ex__"):
                result = func(*args, **kwargs or {})
                if not isinstance(result, Tensor):
                    return result
        raise RunError(
            f"{dropped.path} holds an activation, which a compiled step does not keep. To read it after a "
            "step, return it from the loss function: `return loss, {'name': tensor}`."
        )


@dataclass(frozen=True)
class _Trainable:
    flag: bool


@dataclass(frozen=True)
class Write:
    """One change that a step makes."""

    holder: Any  # a container, or the `Location` of a variable
    key: Any  # ABSENT for the whole of a list or set
    value: Any

    def apply(self, value: Any) -> None:
        if isinstance(self.holder, Location):
            _rebind(self.holder, value)
        elif isinstance(value, _Trainable):
            self.holder[self.key].requires_grad_(value.flag)
        elif self.key is ABSENT:
            _refill(self.holder, value)
        elif value is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class Snapshot:
    """The contents of a state's containers, to see what a run of the user's code changes, and undo that."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._contents = [
            [None if _is_large_array(container) else _contents(container) for container in group]
            for group, _, _ in state.walk.containers
        ]

    def _changed(self) -> Iterator[tuple[Any, str, Scope, Any]]:
        """Yield each container that has changed, with its path, its scope and its former contents."""
        for (group, path, scope), copies in zip(self.state.walk.containers, self._contents, strict=True):
            for container, contents in zip(group, copies, strict=True):
                if contents is not None and _differs(container, contents):
                    yield container, path, scope, contents

    def writes(
        self, is_activation: Callable[[Tensor], bool], value_of: Callable[[Tensor], Tensor | None]
    ) -> tuple[Write, ...]:
        """Return the run's changes to Python state that each step must repeat after `restore` undoes them.

        A module that was given a tensor other than an activation is caching something that the graph computes
        for itself, so none of that module's changes are repeated. Outside modules such a tensor gets its real
        values, since other code may need it: a gradient scaler creates its scale in this way.
        """
        modules = self.state.model.modules()
        members = {id(table) for module in modules for table in module_tables(vars(module))[:2]}
        stored: list[Write] = []
        recorded: list[tuple[Write, str | None]] = []  # with their module, or None outside modules
        caching: set[str | None] = set()
        taken_back = False
        for write, path, scope in self._changes():
            leaves: dict[str, Any] = {}
            tree, home = flatten(write.value, path, leaves), scope.module if scope.owned else None
            fakes = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, FakeTensor)}
            real = {
                name: DroppedActivation.like(fake, name)
                if is_activation(fake)
                else None
                if scope.owned
                else value_of(fake)
                for name, fake in fakes.items()
            }
            taken_back |= bool(fakes) and not scope.owned
            if any(tensor is None for tensor in real.values()):
                caching.add(home)
            elif id(write.holder) not in members:
                real_write = replace(write, value=unflatten(tree, leaves | real)) if fakes else write
                if fakes and all(isinstance(tensor, DroppedActivation) for tensor in real.values()):
                    stored.append(real_write)
                else:
                    recorded.append((real_write, home))
        if not taken_back:
            caching.add(None)
        for path, tensor in self.state.tensors.items():
            place, before = self.state.walk.places[path], self.state.summaries[path]
            if id(place.table) in members and tensor.requires_grad != before.requires_grad and tensor.is_leaf:  # type: ignore[attr-defined]
                stored.append(Write(place.table, place.key, _Trainable(tensor.requires_grad)))
        return *stored, *(write for write, module in recorded if module not in caching)

    def _changes(self) -> list[tuple[Write, str, Any]]:
        changes = []
        for container, path, scope, contents in self._changed():
            if not isinstance(container, dict):
                changes.append((Write(container, ABSENT, _contents(container)), path, scope))
                continue
            now = _contents(container)
            for key in contents | now:
                if (value := now.get(key, ABSENT)) is not contents.get(key, ABSENT):
                    changes.append((Write(container, key, value), f"{path}.{key}".lstrip("."), scope))
        after = self.state.now()
        for path, place in self._rebound(after).items():
            changes.append((Write(place, place.key, after.values[path]), path, place.scope))
        return changes

    def _rebound(self, after: State) -> dict[str, Location]:
        """The variables, and attributes of classes, functions and Python modules, that have a new value."""
        return {
            path: place
            for path, place in after.walk.places.items()
            if after.values[path] is not self.state.values.get(path, ABSENT)
            and isinstance(place.owner, type | types.FunctionType | types.ModuleType)
            and place.table is not None
        }

    def restore(self, everything: bool = False) -> None:
        """Undo the changes to modules and inputs, and all other changes too if any stored a substitute."""
        for container, _, scope, contents in self._changed():
            if scope.owned:
                _refill(container, contents)
        before, after = self.state, self.state.now()
        for path in differences(before.summaries, after.summaries):
            if is_cache(cache := after.values.get(path)) and _caches_substitutes(cache):
                cache.cache_clear()  # type: ignore[union-attr]
        new = (value for path, value in after.values.items() if value is not before.values.get(path))
        if everything or any(map(_is_substitute, new)):
            for container, _, _, contents in self._changed():
                _refill(container, contents)
            for path, place in self._rebound(after).items():
                if path in before.values or holds_substitute(after.values[path]):
                    _rebind(place, before.values.get(path, ABSENT))


def _is_substitute(value: object) -> bool:
    return issubclass(type(value), FakeTensor | Substitute)


def holds_substitute(value: object) -> bool:
    leaves: dict[str, object] = {}
    flatten(value, "", leaves)
    return any(map(_is_substitute, leaves.values()))


def _caches_substitutes(cache: object) -> bool:
    # The only way into a functools cache, of which single entries cannot be removed.
    return holds_substitute([referent for referent in gc.get_referents(cache) if not callable(referent)])


def _is_large_array(container: Any) -> bool:
    return is_array(container) and container.nbytes > _LARGEST_COPY_BYTES


def _contents(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container.items())
    return container.copy() if is_array(container) else list(container)


def _differs(container: Any, contents: Any) -> bool:
    if not isinstance(contents, dict | list):  # an array
        return bool(container.tobytes() != contents.tobytes())
    if len(container) != len(contents) or any(map(operator.is_not, container, contents)):
        return True
    return isinstance(contents, dict) and any(map(operator.is_not, container.values(), contents.values()))


def _refill(container: Any, contents: Any) -> None:
    if not _differs(container, contents):
        return
    if is_array(container):
        container[...] = contents
    else:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _rebind(place: Location, value: object) -> None:
    put: Callable[..., None]
    remove: Callable[..., Any]
    if isinstance(place.table, types.CellType):
        put, remove, key = setattr, delattr, "cell_contents"
    elif isinstance(place.owner, type):
        put, remove, key = setattr, delattr, place.key
    else:
        put, remove, key = operator.setitem, operator.delitem, place.key
    holder: Any = place.owner if isinstance(place.owner, type) else place.table
    if value is not ABSENT:
        put(holder, key, value)
    elif place.read() is not ABSENT:
        remove(holder, key)
