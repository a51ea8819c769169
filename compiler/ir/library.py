"""Registration of ops. `torch.library.custom_op` would add tens of microseconds to every call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfx.compiler.torch_private import OpOverload


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
    namespace: str = "shardfx",
) -> OpOverload:
    """Register an op. It has no derivative: capture wraps the ops that need one."""
    library = _library(namespace)
    name = library.define(schema, tags=tuple(tags))
    library.impl(name, real, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
    op: OpOverload = getattr(getattr(torch.ops, namespace), name).default
    return op
