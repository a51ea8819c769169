"""TRL's `SFTTrainer`, with a spec."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardfx.compiler.versions import require_supported

require_supported("trl")

import torch
import trl
from trl.trainer.utils import FusedCausalLMOutput

from shardfx.integrations.transformers import Trainer

_IGNORED = -100


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer` with one more argument, `spec`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        base.forward = _with_plain_head(base.forward)


def _with_plain_head(forward: Callable[..., Any]) -> Callable[..., Any]:
    """TRL's fused head picks tokens by a mask on CUDA, and runs Triton on them, which no trace can follow.

    This gives the same figures for each token from plain ops, which a spec can also split by vocabulary.
    """

    @functools.wraps(forward)
    def plain(*args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return forward(*args, **kwargs)
        labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        output = forward(*args, **kwargs | {"use_cache": False})
        logits = output.logits.float()
        # The labels are shifted instead of the logits, which are far bigger.
        ahead = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED) if targets is None else targets
        mask, all_log_probs = ahead != _IGNORED, logits.log_softmax(-1)
        log_probs = -torch.nn.functional.nll_loss(
            all_log_probs.flatten(0, 1), ahead.flatten(), reduction="none"
        )
        with torch.no_grad():
            entropy = -(all_log_probs.exp() * all_log_probs).sum(-1) * mask
            is_top1 = (logits.argmax(-1) == ahead) & mask
        figures = {
            "log_probs": log_probs.view_as(ahead),
            "entropy": entropy,
            "is_top1": is_top1,
            "label_mask": mask,
        }
        if targets is None:
            figures = {name: values[:, :-1] for name, values in figures.items()}
        return FusedCausalLMOutput(aux_loss=output.get("aux_loss"), **figures)

    return plain
