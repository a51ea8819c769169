"""Watch everything inside a value, however large or deep, with no loop in Python."""

from __future__ import annotations

import argparse
import functools
import itertools
import logging
import operator
import os
import types
import zlib
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.pytrees import SCALARS, attributes
from shardfx.compiler.state.code import is_installed, is_users
from shardfx.compiler.state.python_state import State
from shardfx.compiler.state.summaries import has_buffer, is_array, is_scalar

_BYTES_AN_ITEM = 64  # that take as long to compare as one item
_ITEMS_A_WALK = 20_000  # what an object costs that needs a walk of its own
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap, type(os.environ))
_SEQUENCES = (list, tuple, deque, set, frozenset)


class TooLarge(Exception):
    """The value holds more items than the limit."""


class DeepSnapshot:
    """A snapshot of all that is inside the value which `read` returns. It runs none of the user's code."""

    def __init__(self, read: Callable[[], Any], limit: int) -> None:
        self._read, self._root = read, read()
        self._sequences: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._arrays: list[Any] = []
        self._walked: list[Any] = []
        self.size = 0
        waiting, seen = [self._root], set[int]()
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                children = self._add(value)
                if self.size > limit:
                    raise TooLarge
                waiting += [child for child in children if type(child) not in SCALARS]
        self._items, self._summary = list(self._all_items()), self._summarize()
        self._state = State(nn.Module(), tuple(self._walked), {}) if self._walked else None

    def _add(self, value: Any) -> Iterator[Any]:
        """Record a container, and return what is directly inside it."""
        if is_scalar(value) or isinstance(value, Tensor | logging.Logger):
            return iter(())
        if is_array(value) or has_buffer(value):
            self._arrays.append(value)
            self.size += (value if is_array(value) else memoryview(value)).nbytes // _BYTES_AN_ITEM
            return iter(())
        if _needs_a_walk(value):
            self._walked.append(value)
            self.size += _ITEMS_A_WALK
            return iter(())
        is_record = is_users(type(value).__module__) or isinstance(value, _RECORDS)
        fields = [attributes(value)] if is_record and hasattr(value, "__dict__") and attributes(value) else []
        if isinstance(value, dict):
            self._dicts.append(value)
            self.size += 2 * dict.__len__(value)
            return itertools.chain(dict.values(value), fields)
        if isinstance(value, _SEQUENCES):
            self._sequences.append(value)
            self.size += len(value)
            return itertools.chain(value, fields)
        return iter(fields)

    def _all_items(self) -> Iterator[Any]:
        tables = *self._sequences, *map(dict.keys, self._dicts), *map(dict.values, self._dicts)
        return itertools.chain.from_iterable(tables)

    def _summarize(self) -> list[int]:
        lengths = [*map(len, self._sequences), *map(dict.__len__, self._dicts)]
        return lengths + [
            zlib.crc32(array.tobytes() if is_array(array) else bytes(array)) for array in self._arrays
        ]

    def is_unchanged(self) -> bool:
        if self._state is not None and self._state.now() is not self._state:
            return False
        try:
            if not is_same(self._read(), self._root) or self._summarize() != self._summary:
                return False
            if all(map(operator.is_, self._all_items(), self._items)):
                return True
            items = list(self._all_items())
        except (LookupError, AttributeError, RuntimeError):  # the item is gone, or a thread is changing it
            return False
        if len(items) != len(self._items) or not all(map(is_same, items, self._items)):
            return False
        self._items = items
        return True


def _needs_a_walk(value: Any) -> bool:
    """Whether it has state that is not in its `__dict__`: a script's function, a module, or slots."""
    if isinstance(value, types.FunctionType):
        variables = value.__globals__
        return is_users(variables.get("__name__")) and not is_installed(variables.get("__file__"))
    has_slots = is_users(type(value).__module__) and bool(getattr(type(value), "__slots__", ()))
    return has_slots or isinstance(value, nn.Module | types.MethodType | functools.partial)


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are one object, or equal numbers, or views of the same part of an array."""
    if one is other or type(one) is not type(other):
        return one is other
    if is_scalar(one):
        return repr(one) == repr(other)
    return is_array(one) and one.__array_interface__ == other.__array_interface__
