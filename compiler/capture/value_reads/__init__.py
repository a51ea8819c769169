"""The reads of a tensor's value in Python that a trace can stand for. Any other is refused where it is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfx.compiler.capture.constant_values import BRANCH
from shardfx.compiler.capture.errors import PlacedError
from shardfx.compiler.capture.origins import Origins
from shardfx.compiler.capture.overrides import set_item
from shardfx.compiler.capture.pytrees import flatten
from shardfx.compiler.capture.recorder import Recorder
from shardfx.compiler.capture.value_reads.assertions import Checked, passing_answer
from shardfx.compiler.capture.value_reads.ctc import Selected, ctc_loss
from shardfx.compiler.capture.value_reads.layerdrop import Branches, LayerDrop
from shardfx.compiler.capture.value_reads.masked_rows import MaskedRows, Selection, is_mask
from shardfx.compiler.capture.value_reads.ragged_splits import replacing_split
from shardfx.compiler.capture.value_reads.unread import Opaque, Unread
from shardfx.compiler.errors import CompileError


class ValueReads:
    """Follows one run of a model."""

    def __init__(self, model: nn.Module, recorder: Recorder, origins: Origins, drop: LayerDrop) -> None:
        self._origins, self._hooks = origins, contextlib.ExitStack()
        self._branches = Branches(model, recorder, drop, self._hooks)
        self._unread: list[Opaque] = []
        self._failures: list[Tensor] = []
        self._places: list[str] = []
        self.replacements: dict[Any, Callable[..., Any]] = {
            Tensor.__bool__: self._bool,
            Tensor.item: self._item,
            Tensor.__getitem__: self._index,
            Tensor.__setitem__: _assign,
            Tensor.masked_select: self._select,
            torch.masked_select: self._select,
            functional.ctc_loss: functools.partial(ctc_loss, self._require),
            **{function: replacing_split(function) for function in (Tensor.split, torch.split)},
        }

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        try:
            with self._hooks:
                yield
        except PlacedError:
            raise
        except Exception as error:
            # Python names the class of an operand that it cannot use.
            if Unread.__name__ in str(error) and all(it.used for it in self._unread):
                raise CompileError(BRANCH).with_traceback(error.__traceback__) from None
            if all(it.used for it in self._unread):
                raise
        for value in self._unread:
            if not value.used:
                value.refuse()

    def with_checks(self, result: Any) -> Any:
        """The model's result, with the outcomes of its assertions if it has any."""
        flatten(result, "result", leaves := dict[str, object]())
        for leaf in leaves.values():
            if isinstance(leaf, Opaque):
                leaf.refuse()
        return Checked(result, tuple(self._failures), tuple(self._places)) if self._failures else result

    def _bool(self, condition: Tensor) -> bool:
        try:
            return bool(condition)
        except CompileError:
            if (answer := passing_answer()) is None:
                return self._branches.read(condition)
        self._require(condition.reshape(()).bool() == answer)
        return answer

    def _require(self, holds: Tensor) -> None:
        # Checkpointing makes the same checks again in backward.
        if self._origins.phase == "forward":
            origin = self._origins.of_caller()
            self._failures.append(~holds)
            self._places.append(f"{origin.file}:{origin.line}")

    def _select(self, input: Tensor, mask: Tensor) -> Any:
        try:
            return input.masked_select(mask)
        except CompileError as error:
            self._unread.append(Selected(input, mask, self._origins.of_caller(), str(error)))
            return self._unread[-1]

    def _index(self, tensor: Tensor, index: Any) -> Any:
        try:
            return tensor[index]
        except CompileError as error:
            if not is_mask(index) or index.shape != tensor.shape[: index.dim()]:
                raise
            return Selection(index, self._origins.of_caller(), str(error), self._require).of(tensor)

    def _item(self, tensor: Tensor) -> Any:
        try:
            return tensor.item()
        except CompileError:
            return Unread(tensor, self._origins.of_caller(), self._unread)


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, MaskedRows):
        value.put(tensor, index)
    else:
        set_item(tensor, index, value)
