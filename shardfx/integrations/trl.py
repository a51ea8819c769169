"""TRL's `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`, with a spec."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

from shardfx.compiler.versions import require_supported

require_supported("trl")

import torch
import trl
from torch import nn
from trl.trainer.utils import FusedCausalLMOutput

from shardfx.compiler.errors import CompileError
from shardfx.integrations.transformers import Trainer
from shardfx.model import ShardedModel

_IGNORED = -100
_EXAMPLE_TOKENS = 256


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer` with one more argument, `spec`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _use_plain_head(self.model)


class _TrainerWithReference(Trainer):
    """Shards TRL's reference model together with the policy."""

    ref_model: Any

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_model
        # Preparing the reference model would move all of it to the device.
        self.accelerator.prepare_model = lambda model, **options: (
            model if model is self.ref_model else prepare(model, **options)
        )

    def _shard(self, model: nn.Module, example: dict[str, Any] | None) -> ShardedModel:
        if self.ref_model is not None and not isinstance(self.ref_model, ShardedModel):
            self.ref_model = super()._shard(self.ref_model, example)
        return super()._shard(model, example)


class DPOTrainer(_TrainerWithReference, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer` with one more argument, `spec`, which shards the reference model too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        extras = ("mean_logits", "log_sum_sq_probs") if self.use_weighting else ("mean_logits",)
        _use_plain_head(self.model, extras)
        if self.ref_model is not None:
            _use_plain_head(self.ref_model)

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Any]) -> Any:
        """`precompute_ref_log_probs` calls this from the constructor, before anything is sharded."""
        model = model if self._is_sharded() else model.to(self.args.device)
        return super().compute_ref_log_probs(model, inputs)


class GRPOTrainer(_TrainerWithReference, trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer` with one more argument, `spec`, which shards the reference model too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for model in [self.model] if self.ref_model is None else [self.model, self.ref_model]:
            _use_plain_head(model, ("entropy_gradient",), self.temperature)
            if self.args.cast_lm_head_to_fp32:
                head = model.get_output_embeddings()
                head.forward = torch.autocast(self.args.device.type, enabled=False)(head.forward)
        # TRL gathers these from every rank, so the peers' would be logged again.
        once, length = self.accelerator.once_per_data_shard, self.args.generation_batch_size
        self._logs |= {name: _Log(once, length) for name in ("prompt", "completion", "images")}
        self._logs["extra"].default_factory = functools.partial(_Log, once, length)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args, shards = self.args, self.accelerator.num_processes
        if args.use_vllm or args.use_transformers_continuous_batching:
            raise CompileError(
                "Only the model's own generate gathers sharded weights, so leave out use_vllm and "
                "use_transformers_continuous_batching."
            )
        # The config has counted every rank as a data shard.
        args.generation_batch_size = args.per_device_train_batch_size * shards * args.steps_per_generation
        sizes = {"per_device_train_batch_size": (args.generation_batch_size, args.num_generations)}
        if args.eval_strategy != "no":
            group = args.num_generations_eval or args.num_generations
            sizes["per_device_eval_batch_size"] = (args.per_device_eval_batch_size * shards, group)
        for name, (rows, group) in sizes.items():
            if rows % group:
                raise CompileError(
                    f"The spec's {shards} data shards generate {rows} completions at a time, which is not a "
                    f"multiple of the {group} for each prompt. Change {name}."
                )

    def _example(self) -> dict[str, Any]:
        """Return a dummy batch to plan with, since generating a real one needs the sharded model."""
        shape = (self.args.per_device_train_batch_size, self.args.max_completion_length or _EXAMPLE_TOKENS)
        names = ("input_ids", "attention_mask", "labels")
        return {name: torch.ones(shape, dtype=torch.long) for name in names} | {"fused_lm_head": True}

    def _get_per_token_logps_and_entropies(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """TRL scores completions with the unwrapped model, which would run eagerly."""
        model = self.sharded if model is self.model else model
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        return self.accelerator.once_per_data_shard(super()._calculate_rewards(*args, **kwargs))


class _Log(collections.deque[Any]):
    def __init__(self, once: Callable[[list[Any]], list[Any]], length: int) -> None:
        super().__init__(maxlen=length)
        self._once = once

    def extend(self, items: Iterable[Any]) -> None:
        super().extend(self._once(list(items)))


def _use_plain_head(model: Any, extras: tuple[str, ...] = (), temperature: float = 1.0) -> None:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base.forward = _with_plain_head(base.forward, extras, temperature)


def _with_plain_head(
    forward: Callable[..., Any], extras: tuple[str, ...], temperature: float
) -> Callable[..., Any]:
    """Wrap `forward` to replace TRL's fused head with plain ops, which a spec can split by vocabulary.

    On CUDA the fused head selects tokens by a mask and runs Triton on them, which cannot be traced.
    """

    @functools.wraps(forward)
    def plain(*args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return forward(*args, **kwargs)
        labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        output = forward(*args, **kwargs | {"use_cache": False})
        logits = output.logits.float() if temperature == 1 else output.logits.float() / temperature
        # The labels are shifted instead of the logits, which are far bigger.
        ahead = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED) if targets is None else targets
        mask, all_log_probs = ahead != _IGNORED, logits.log_softmax(-1)
        log_probs = -torch.nn.functional.nll_loss(
            all_log_probs.flatten(0, 1), ahead.flatten(), reduction="none"
        )
        with torch.set_grad_enabled(torch.is_grad_enabled() and "entropy_gradient" in extras):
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
