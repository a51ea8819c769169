"""torch's own decompositions, for ops that the table does not know."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.rules.pointwise import is_tagged_pointwise
from shardfx.compiler.rules.strided import STRIDED_OPS
from shardfx.compiler.rules.table import EXPANSIONS, RULES
from shardfx.compiler.torch_private import TorchDispatchMode, decomposition, schema


def is_known(op: Any) -> bool:
    return op in RULES or op in EXPANSIONS or is_tagged_pointwise(op)


class _Watch(TorchDispatchMode):
    """Records whether every op that makes a tensor is one that can be split."""

    splittable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any("Tensor" in str(result.type) for result in schema(func).returns):
            self.splittable &= is_known(func) and func not in STRIDED_OPS and not schema(func).is_mutable
        return func(*args, **kwargs or {})


@functools.lru_cache(maxsize=1024)
def decomposed(op: Any, kinds: tuple[TensorType | None, ...]) -> Callable[..., Any] | None:
    """Return torch's decomposition of `op` as an expansion, or None if torch has none.

    The expansion returns `NotImplemented` unless all its ops have rules, since other ops may depend on
    strides.
    """
    function = decomposition(op)
    if function is None:
        return None

    def expand(*args: Any, **kwargs: Any) -> Any:
        with _Watch() as watch:  # type: ignore[no-untyped-call]
            try:
                result = function(*args, **kwargs)
            except Exception:  # many cover fewer calls than the kernel does, and say so in any way
                return NotImplemented
        # Some give dummies for the results that only the op's own backward reads.
        pairs = zip(result if isinstance(result, tuple | list) else [result], kinds, strict=True)
        faithful = all(not kind or (x.shape, x.dtype) == (kind.shape, kind.dtype) for x, kind in pairs)
        return result if watch.splittable and faithful else NotImplemented

    return expand
