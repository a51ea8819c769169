"""shardfx's own ops, in the `shardfx::` namespace. Importing this package registers them."""

from collections.abc import Callable
from typing import Any

from shardfx.compiler.ops import attention, random, routing

# For Inductor, which can fuse these ops, or call them at less cost, once they are written in ATen's.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    attention.ATTENTION: attention.decomposed,
    attention.ATTENTION_BACKWARD: attention.decomposed_backward,
    random.SITE_KEY: random.site_key,
    random.RANDOM_BITS: random.random_bits,
    routing.DISPATCH: routing.dispatch,
    routing.COMBINE: routing.combine,
    routing.EXPERT_ROWS: routing.expert_rows,
}

__all__ = ["DECOMPOSITIONS", "attention", "random"]
