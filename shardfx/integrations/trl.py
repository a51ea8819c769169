"""TRL's `SFTTrainer` and `DPOTrainer`, with a spec."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardfx.compiler.versions import require_supported

require_supported("trl")

import torch
import trl
from torch import nn
from trl.trainer.utils import FusedCausalLMOutput

from shardfx.integrations.transformers import Trainer
from shardfx.model import ShardedModel

_IGNORED = -100


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer` with one more argument, `spec`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _use_plain_head(self.model)


class DPOTrainer(Trainer, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` with one more argument, `spec`, which shards the reference model too."""

    ref_model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _use_plain_head(self.model, ("mean_logits", "log_sum_sq_probs")[: 1 + self.use_weighting])
        if self.ref_model is not None:
            _use_plain_head(self.ref_model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # TRL prepares the reference model, which would move all of it to the device.
        self.accelerator.prepare_model = lambda model, **options: model

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """`precompute_ref_log_probs` calls this from the constructor, before anything is sharded."""
        model = model if self._is_sharded() else model.to(self.args.device)
        return super().compute_ref_log_probs(model, inputs)

    def _shard(self, model: nn.Module, example: dict[str, Any] | None) -> ShardedModel:
        if self.ref_model is not None and not isinstance(self.ref_model, ShardedModel):
            self.ref_model = super()._shard(self.ref_model, example)
        return super()._shard(model, example)


def _use_plain_head(model: Any, extras: tuple[str, ...] = ()) -> None:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base.forward = _with_plain_head(base.forward, extras)


def _with_plain_head(forward: Callable[..., Any], extras: tuple[str, ...]) -> Callable[..., Any]:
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
        if "mean_logits" in extras:
            figures["mean_logits"] = logits.detach().mean(-1) * mask
        if "log_sum_sq_probs" in extras:
            figures["log_sum_sq_probs"] = (2 * all_log_probs.detach()).logsumexp(-1) * mask
        if targets is None:
            figures = {name: values[:, :-1] for name, values in figures.items()}
        return FusedCausalLMOutput(aux_loss=output.get("aux_loss"), **figures)

    return plain
