"""Check that a model does with a size that varies what it does with an int.

torch records a guard for each comparison of a SymInt, but cannot see `isinstance(size, int)` or `str(size)`.
So the forward pass runs on ints first, and must then call the same torch functions with the same numbers.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Self

from torch import fx
from torch.overrides import TorchFunctionMode

from shardfx.compiler.capture.symbolic import hinted
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.pytrees import SCALARS

_OTHER_PATH = (
    "this does something else when a size is not a plain int. Avoid tests like isinstance(size, int)."
)


class SamePath(TorchFunctionMode):
    """Records the calls that make tensors when it is first entered, and demands the same the second time."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: deque[str] = deque()
        self._turn = 0
        self.is_in_second_pass = False

    def __enter__(self) -> Self:
        self._turn += 1
        self.is_in_second_pass = self._turn == 2
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if self._turn == 2 and self._calls and error is None:
            raise CompileError(_OTHER_PATH)
        self.is_in_second_pass &= error is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if tensors_in(result) or name == "__setitem__":
            text = f"{name}{fx.node.map_aggregate(hinted((args, kwargs)), _if_number)}"
            if self._turn == 1:
                self._calls.append(text)
            elif not self._calls or self._calls.popleft() != text:
                raise CompileError(_OTHER_PATH)
        return result


def _if_number(value: Any) -> Any:
    return value if type(value) in SCALARS else ...
