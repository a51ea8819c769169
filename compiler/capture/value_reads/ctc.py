"""`ctc_loss`, also of targets that a mask has picked out of padded rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.capture.value_reads.unread import Opaque
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.ops.ctc import CtcLosses


class Selected(Opaque):
    """What `masked_select` gives in a trace. Only `ctc_loss` can take it."""

    __slots__ = ("mask", "values")

    def __init__(self, values: Tensor, mask: Tensor, origin: Origin, message: CompileError) -> None:
        super().__init__(origin, message)
        self.values, self.mask = values, mask


def ctc_loss(
    require: Callable[[Tensor], None],
    log_probs: Tensor,
    targets: Tensor | Selected,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Trace `F.ctc_loss`. `require` adds a condition that the step checks when it runs."""
    device, batched = log_probs.device, log_probs.dim() == 3
    lengths, counts = (
        torch.as_tensor(given).to(device).reshape(-1) for given in (input_lengths, target_lengths)
    )
    if isinstance(targets, Selected):
        if targets.values.dim() != 2 or targets.values.shape != targets.mask.shape:
            targets.refuse()
        targets.used = True
        require((targets.mask.sum(1) == counts).all())
        targets = targets.values.gather(1, (~targets.mask).byte().argsort(dim=1, stable=True))
    elif targets.dim() == 1:
        places = (counts.cumsum(0) - counts)[:, None] + torch.arange(targets.shape[0], device=device)
        targets = targets[places.clamp(max=targets.shape[0] - 1)]
    scores = log_probs if batched else log_probs[:, None]
    if torch.is_autocast_enabled(device.type) and scores.dtype != torch.float64:
        scores = scores.float()
    losses: Tensor = CtcLosses.apply(scores, targets.long(), lengths, counts, blank, zero_infinity)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses if batched else losses[0]
    return {"sum": losses.sum, "mean": (losses / counts.clamp(min=1)).mean}[reduction]()
