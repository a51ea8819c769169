"""The backends of `scaled_dot_product_attention`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardfx.compiler.torch_private.modes import real_tensors


def sdpa_priority() -> list[int]:
    """Return all values of `SDPBackend`, in the order in which torch's attention tries them."""
    return torch._C._get_sdp_priority_order()


def settle_sdpa_priority() -> list[int]:
    """Make torch choose the order for the current GPU now, and return it.

    It would do so in its first attention call, and overwrite an order that the user has set. This keeps that.
    """
    backend = nn.attention.SDPBackend
    initial = [backend.FLASH_ATTENTION, backend.EFFICIENT_ATTENTION, backend.MATH, backend.CUDNN_ATTENTION]
    before = sdpa_priority()
    with real_tensors(), any_sdpa_backend():
        probe = torch.empty(1, 1, 8, 8, device="cuda")
        torch._fused_sdp_choice(probe, probe, probe)
    settled = sdpa_priority()
    if before[:4] != [choice.value for choice in initial]:
        torch._C._set_sdp_priority_order(before)
    return settled


@contextlib.contextmanager
def any_sdpa_backend() -> Iterator[None]:
    """Enable all backends, so that `can_use_flash_attention` and the like say what a kernel can run."""
    C = torch._C
    switches = (
        (C._get_cudnn_sdp_enabled, C._set_sdp_use_cudnn),
        (C._get_flash_sdp_enabled, C._set_sdp_use_flash),
        (C._get_mem_efficient_sdp_enabled, C._set_sdp_use_mem_efficient),
        (C._get_math_sdp_enabled, C._set_sdp_use_math),
        (C._get_cudnn_enabled, C._set_cudnn_enabled),
        (
            lambda: not C._get_deterministic_algorithms() or C._get_deterministic_algorithms_warn_only(),
            lambda lenient: C._set_deterministic_algorithms(True, warn_only=lenient),
        ),
    )
    switched_off = [switch for is_on, switch in switches if not is_on()]
    for switch in switched_off:
        switch(True)
    try:
        yield
    finally:
        for switch in switched_off:
            switch(False)
