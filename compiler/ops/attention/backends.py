"""Which attention kernels `torch.nn.attention.sdpa_kernel` allows.

torch keeps that in global flags, which may change between a forward and its backward. So they are read once,
while tracing, and both ops get the result as their `backends` argument.
"""

from __future__ import annotations

import functools

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from shardfx.compiler.torch_private import sdpa_priority, settle_sdpa_priority

_NAMES = {
    SDPBackend.CUDNN_ATTENTION.value: "cudnn",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.MATH.value: "math",
}


def current_backends(cudnn_enabled: bool) -> str | None:
    """Return the enabled backends in order of priority, as in "flash,math", or None for torch's default.

    The default depends on the GPU. Leaving it unnamed lets ranks with different GPUs trace the same graph.
    `cudnn_enabled` is the user's `torch.backends.cudnn.enabled`.
    """
    default = _default_order(torch.cuda.is_initialized())
    deterministic = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    enabled = {
        "cudnn": cuda.cudnn_sdp_enabled() and cudnn_enabled and not deterministic,
        "flash": cuda.flash_sdp_enabled(),
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    names = [name for name in _named(sdpa_priority()) if enabled[name]]
    return None if names == default else ",".join(names)


def allowed_backends(recorded: str | None) -> list[str]:
    """Return the names in a result of `current_backends`, in order of priority."""
    if recorded is None:
        return _default_order(torch.cuda.is_initialized())
    return recorded.split(",")


@functools.cache
def _default_order(on_gpu: bool) -> list[str]:
    return _named(settle_sdpa_priority() if on_gpu else sdpa_priority())


def _named(backends: list[int]) -> list[str]:
    return [_NAMES[number] for number in backends if number in _NAMES]
