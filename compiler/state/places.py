"""The places that a walk has found, and the order in which it visits them: first those that code names."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardfx.compiler.state.summaries import (
    ABSENT,
)

# What Python and torch call without the user's code naming it.
IMPLICIT = (
    *("forward", "backward", "setup_context", "training", "__torch_function__", "__call__", "__getattr__"),
    *("__getattribute__", "__getitem__", "__iter__", "__len__", "__contains__", "__enter__", "__exit__"),
    *("__bool__", "__float__", "__mul__", "__rmul__"),
)


class Scope(NamedTuple):
    """How the walk came to a place."""

    module: str  # the last module of the model that it passed
    owned: bool  # whether only attributes and items lie between a module, or an input, and the place
    width: int
    in_library: bool = False  # whether it passed a global of installed code


class Location(NamedTuple):
    owner: Any  # the object, container, class or function that has it
    table: Any  # the dict, list or cell that holds the value, if one does
    key: Any
    read: Callable[[], Any]
    scope: Scope


class Places:
    """`Walk` adds to these as it visits each value in the queue."""

    def __init__(self) -> None:
        self.places: dict[str, Location] = {}
        self.values: dict[str, Any] = {}
        self.unnamed: set[str] = set()
        self._queue: deque[tuple[str, Scope]] = deque()
        self._names: set[str] = set()  # in the bytecode seen so far
        # By name: what to call, or the path of a deferred place.
        self._waiting: defaultdict[str, list[Callable[[], None] | str]] = defaultdict(list)
        self._deferred: dict[str, Scope] = {}  # the places whose keys no code has named yet

    def _learn(self, names: tuple[str, ...]) -> None:
        for name in names:
            if name not in self._names and (not name.startswith("__") or name in IMPLICIT):
                self._names.add(name)
                for action in self._waiting.pop(name, ()):
                    if isinstance(action, str):
                        self._resume(action)
                    else:
                        action()

    def _if_named(self, name: str, action: Callable[[], Any]) -> None:
        if name in self._names:
            action()
        else:
            self._waiting[name].append(action)

    def _add(
        self,
        path: str,
        owner: Any,
        table: Any,
        key: Any,
        read: Callable[[], Any],
        scope: Scope,
        sure: bool = True,
    ) -> None:
        """Record a place. Unless `sure`, walking it is put off until its key appears in some bytecode."""
        while path in self.places:
            path += "'"
        self.places[path], self.values[path] = Location(owner, table, key, read, scope), read()
        if sure or key in self._names:
            self._queue.append((path, scope))
        else:
            self._deferred[path] = scope
            self._waiting[key].append(path)

    def _resume(self, path: str) -> None:
        self.unnamed.discard(path)
        if path in self._deferred:
            self._queue.append((path, self._deferred.pop(path)))

    def _entry(self, path: str, owner: Any, table: Any, key: Any, scope: Scope, sure: bool = True) -> None:
        get = dict.get if isinstance(table, dict) else type(table).get
        self._add(path, owner, table, key, partial(get, table, key, ABSENT), scope, sure)
