"""The patterns in which traced Python may read a tensor's value. Any other read is refused at its line."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from shardfx.compiler.capture.constant_values import BRANCH
from shardfx.compiler.capture.errors import PlacedError
from shardfx.compiler.capture.origins import Origins
from shardfx.compiler.capture.overrides import set_item
from shardfx.compiler.capture.recorder import Recorder
from shardfx.compiler.capture.value_reads.assertions import Check, Checked, passing_answer
from shardfx.compiler.capture.value_reads.ctc import Selected, ctc_loss
from shardfx.compiler.capture.value_reads.layerdrop import Branches, LayerDrop, is_draw
from shardfx.compiler.capture.value_reads.masked_rows import USES, MaskedRows, Selection, is_mask
from shardfx.compiler.capture.value_reads.one_sided import OTHER_SIDE, Assumption
from shardfx.compiler.capture.value_reads.ragged_splits import replacing_split
from shardfx.compiler.capture.value_reads.unread import Opaque, Unread
from shardfx.compiler.errors import CompileError
from shardfx.compiler.pytrees import flatten
from shardfx.compiler.state.code import is_users
from shardfx.compiler.torch_private import TENSOR_CHECK, storage_id


class ValueReads:
    """Follows one run of a model."""

    def __init__(
        self, model: nn.Module, recorder: Recorder, origins: Origins, drop: LayerDrop, assumption: Assumption
    ) -> None:
        self._model, self._recorder, self._assumption = model, recorder, assumption
        self._assumed: fx.Node | None = None
        self._origins, self._hooks = origins, contextlib.ExitStack()
        self._branches = Branches(model, recorder, drop, self._hooks)
        self._unread: list[Opaque] = []
        self._checks: list[Check] = []
        self.replacements: dict[Any, Callable[..., Any]] = {
            Tensor.__bool__: self._bool,
            Tensor.item: self._item,
            Tensor.__getitem__: self._index,
            Tensor.__setitem__: _assign,
            Tensor.clamp_: self._clamp,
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
            if all(proxy.used for proxy in self._unread):
                if (suspect := _refused_proxy(error)) is None:
                    raise
                raise CompileError(str(suspect.message)).with_traceback(error.__traceback__) from None
        for value in self._unread:
            if not value.used:
                value.refuse()

    def with_checks(self, result: Any) -> Any:
        """The model's result, with the outcomes of its assertions if it has any."""
        flatten(result, "result", leaves := dict[str, object]())
        for leaf in leaves.values():
            if isinstance(leaf, Opaque):
                leaf.refuse()
        return Checked(result, tuple(self._checks)) if self._checks else result

    def _bool(self, condition: Tensor) -> bool:
        try:
            return bool(condition)
        except CompileError:
            if (answer := passing_answer()) is None:
                return self._branch(condition)
        self._require(condition.reshape(()).bool() == answer)
        return answer

    def _branch(self, condition: Tensor) -> bool:
        node, answer = self._recorder.node(condition), self._assumption.answer
        if condition.dtype == torch.bool and is_draw(node):
            return self._branches.read(condition)
        if answer is None or self._assumed not in (None, node):
            self._assumption.needed = True
            raise CompileError(BRANCH) from None
        if self._assumed is None:
            self._assumed = node
            self._require(condition.reshape(()).bool() == answer, OTHER_SIDE)
        return answer

    def _clamp(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Trace `clamp_`. A step cannot write to a parameter, so it checks that one is within the bounds."""
        if tensor.requires_grad or storage_id(tensor) not in map(storage_id, self._model.parameters()):
            return tensor.clamp_(*args, **kwargs)
        cause = "this would change a parameter, which must be clamped between steps instead"
        self._require(~((tensor.clamp(*args, **kwargs) - tensor).abs() > 0).any(), cause)
        return tensor

    def _require(self, holds: Tensor, cause: str = "the model's own check failed for this batch") -> None:
        # Checkpointing makes the same checks again in backward.
        if self._origins.phase == "forward":
            origin = self._origins.of_caller()
            self._checks.append(Check(~holds, f"{origin.file}:{origin.line}", cause))

    def _select(self, input: Tensor, mask: Tensor) -> Any:
        try:
            return input.masked_select(mask)
        except CompileError as error:
            self._unread.append(Selected(input, mask, self._origins.of_caller(), error))
            return self._unread[-1]

    def _index(self, tensor: Tensor, index: Any) -> Any:
        try:
            return tensor[index]
        except CompileError as error:
            if not is_mask(index) or index.shape != tensor.shape[: index.dim()]:
                raise
            origin = self._origins.of_caller()
            require = self._require if self._assumption.is_allowed else None
            return Selection(index, origin, type(error)(f"{error} {USES}"), require).of(tensor)

    def _item(self, tensor: Tensor) -> Any:
        try:
            return tensor.item()
        except CompileError:
            if any(frame.f_code is TENSOR_CHECK for frame, _ in traceback.walk_stack(None)):
                self._require(tensor)
                return True
            return Unread(tensor, self._origins.of_caller(), self._unread)


def _refused_proxy(error: Exception) -> Opaque | None:
    """If Python has refused an operand, return a proxy that the user's function holds."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    own = [frame for frame in frames if is_users(frame.f_globals.get("__name__"))]
    variables = own[-1].f_locals.values() if own and isinstance(error, TypeError | AttributeError) else ()
    return next((value for value in variables if isinstance(value, Opaque)), None)


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    if isinstance(value, MaskedRows):
        value.put(tensor, index)
    else:
        set_item(tensor, index, value)
