"""Records the `sdpa_kernel` setting of each attention call in a trace."""

from __future__ import annotations

import torch

from shardfx.compiler.capture.origins import Origins
from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.ops.attention.backends import current_backends
from shardfx.compiler.torch_private import next_autograd_number, running_autograd_number


class AttentionBackends:
    """Create it before the trace starts, because tracing switches `torch.backends.cudnn.enabled` off."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._cudnn_enabled = origins, torch.backends.cudnn.enabled
        self._outermost = current_backends(self._cudnn_enabled)
        self._forward_calls: list[tuple[int, Origin, str | None]] = []

    def of_caller(self) -> str | None:
        """Return the `backends` argument for the attention call that is being traced.

        Activation checkpointing repeats a call in backward, after any `sdpa_kernel` around the forward has
        ended. The repeat gets the setting of the forward call, so that it draws the same dropout mask.
        """
        caller, backends = self._origins.of_caller(), current_backends(self._cudnn_enabled)
        if self._origins.phase == "forward":
            self._forward_calls.append((next_autograd_number(), caller, backends))
            return backends
        running = running_autograd_number()
        if backends != self._outermost or running is None:
            return backends  # an `sdpa_kernel` inside the repeated code has been entered again
        # The running node was made after the forward call or, by a reentrant checkpoint, just before.
        # The repeat's stack lacks the outer modules.
        matches = (
            recorded
            for number, origin, recorded in reversed(self._forward_calls)
            if number <= running + 1
            and (origin.file, origin.line) == (caller.file, caller.line)
            and origin.modules[len(origin.modules) - len(caller.modules) :] == caller.modules
        )
        return next(matches, backends)
