"""Decide where each parameter is stored, from the spec alone."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping

from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.spec import Spec, match_layouts


def plan_storage(
    spec: Spec, mesh: Mesh, types: Mapping[str, TensorType], aliases: Mapping[str, tuple[str, ...]]
) -> dict[str, Storage]:
    """Decide how each parameter is stored.

    `types` has each parameter under its first name, and `aliases` has all of its names.
    """
    shapes = {name: kind.shape for name, kind in types.items()}
    annotated = match_layouts(spec.params, shapes, "parameter", aliases=aliases)
    fsdp_axes = mesh.ordered(spec.fsdp.axes) if spec.fsdp else ()
    storage, offloaded = {}, _offloaded(spec, aliases)
    for name, kind in types.items():
        dims = list(annotated.get(name, ((),) * len(kind.shape)))
        spare = tuple(axis for axis in fsdp_axes if not any(axis in axes for axes in dims))
        dim = fsdp_dim(kind.shape, dims, mesh.size(*spare)) if spare else None
        if dim is not None:
            dims[dim] = spare
        spare = spare if dim is not None else ()
        storage[name] = Storage(kind.shape, kind.dtype, tuple(dims), spare, offloaded=name in offloaded)
    return storage


def _offloaded(spec: Spec, aliases: Mapping[str, tuple[str, ...]]) -> set[str]:
    """Return the parameters that `offload params` names, by themselves or by a module that holds them."""
    if not (patterns := spec.offloaded("params")):
        return set()
    held = defaultdict(list)
    for first, names in aliases.items():
        for name in names:
            for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
                held[prefix].append(first)
    return {
        first
        for pattern in patterns
        for name in pattern.select(held, "parameter or module")
        for first in held[name]
    }


def fsdp_dim(shape: Shape, dims: list[Axes], count: int) -> int | None:
    """The first free dim with an entry for each of `count` ranks, else the largest free one.

    Early dims keep shards contiguous. Sharing a dim with another axis would need strided shards, which
    optimizers and checkpoints do not handle reliably, so a tensor with no free dim stays as it is.
    """
    free = [dim for dim, axes in enumerate(dims) if not axes]
    return max(free, key=lambda dim: min(shape[dim], count), default=None)
