"""Registration of ops. `torch.library.custom_op` would add tens of microseconds to every call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfx.compiler.torch_private import OpOverload

_LIBRARY = torch.library.Library("shardfx", "FRAGMENT")


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> OpOverload:
    """Register an op. It has no derivative: capture wraps the ops that need one."""
    name = _LIBRARY.define(schema, tags=tuple(tags))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"shardfx::{name}", fake, lib=_LIBRARY)
    op: OpOverload = getattr(torch.ops.shardfx, name).default
    return op
