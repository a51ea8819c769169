"""transformers' `Trainer`, with a spec. Its own loop calls the sharded model as it would call DDP."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from shardfx.compiler.versions import require_supported

require_supported("transformers", "accelerate")

import torch
import transformers
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.utils.data import IterableDataset
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shardfx import checkpoints
from shardfx.compiler.capture.call import positional_names
from shardfx.compiler.errors import CompileError
from shardfx.compiler.spec import load_spec
from shardfx.compiling import compile
from shardfx.integrations import common, trainer_checkpoints
from shardfx.integrations.accelerate import DataShardAccelerator
from shardfx.integrations.base_weights import BaseWeights
from shardfx.integrations.batches import HostCopies, peek
from shardfx.model import ShardedModel
from shardfx.runtime.checkpoint.background import wait_for_previous
from shardfx.runtime.checkpoint.pretrained.adapters import adapted_modules
from shardfx.runtime.checkpoint.pretrained.save import plan_export_from_checkpoint
from shardfx.runtime.checkpoint.storage import locate
from shardfx.runtime.model.optimizers import shard_optimizer

# Inside a Trainer's checkpoint: the shards of the weights and of the optimizer's state.
SHARDS_FOLDER = "shardfx"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with one more argument, `spec`.

    `per_device_train_batch_size` is per data shard: tensor-parallel ranks and the stages of a pipeline get
    the same samples. For a subclass of transformers' Trainer, write `class Mine(Trainer, Theirs)`.

    With `background_saves=False`, training waits until a checkpoint is written, and no host memory is kept
    for a copy of the shards.
    """

    model: Any
    optimizer: Any

    def __init__(
        self, *args: Any, spec: common.SpecLike, background_saves: bool = True, **kwargs: Any
    ) -> None:
        self.spec = load_spec(spec)
        self._sharded: ShardedModel | None = None
        self._background_saves = background_saves
        self._in_background = False  # true while a checkpoint that finishes in the background is started
        self._background_save: checkpoints.BackgroundSave | None = None
        self._last_checkpoint: Path | None = None
        self._host_copies = HostCopies()
        super().__init__(*args, **kwargs)
        if stock_callback := self.pop_callback(JITCheckpointCallback):
            self.add_callback(trainer_checkpoints.SaveOnSigterm(stock_callback, lambda: self.sharded._world))

    @property
    def sharded(self) -> ShardedModel:
        """The sharded model. All ranks must ask for it together if nothing has trained or evaluated yet."""
        if not self._is_sharded():
            self._sharded = self._compile()
            self._base_weights = BaseWeights(self._sharded._shards)
        assert self._sharded is not None
        return self._sharded

    def _is_sharded(self) -> bool:
        return self._sharded is not None and self._sharded.module is self.model

    # Data

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        indices = common.data_shards(self.spec, args.world_size)
        rivals = {name: getattr(args, name) for name in ("fsdp", "deepspeed", "parallelism_config")}
        if rival := next((name for name, value in rivals.items() if value), None):
            raise CompileError(f"The spec says how the model is split, so leave out the argument {rival}.")
        if args.bf16_full_eval or args.fp16_full_eval:
            raise CompileError(
                "Sharded weights keep their dtype, so leave out bf16_full_eval and fp16_full_eval. "
                "With bf16 or fp16, evaluation runs under autocast."
            )
        if args.n_gpu > 1:
            raise CompileError(f"This process sees {args.n_gpu} GPUs. Start one for each, with torchrun.")
        if args.train_sampling_strategy == "batch_rebalance" and len(set(indices)) < len(indices):
            raise CompileError(
                "batch_rebalance gives each rank other rows, but under this spec some ranks share theirs. "
                'Pass train_sampling_strategy="group_by_length".'
            )
        super().create_accelerator_and_postprocess()
        DataShardAccelerator.convert(self.accelerator, indices)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(
            super().get_total_train_batch_size(args) * self.accelerator.num_processes // args.world_size
        )

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return int(
            super().floating_point_ops(inputs) * self.accelerator.num_processes // self.args.world_size
        )

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave batches on the host until `_prepare_inputs`, unless rank 0 sends them to the others."""
        accelerator, places = self.accelerator, self.accelerator.device_placement
        dispatches = accelerator.dispatch_batches
        accelerator.device_placement = places and (
            isinstance(dataset, IterableDataset) if dispatches is None else dispatches
        )
        try:
            return super()._get_dataloader(dataset, *args, **kwargs)
        finally:
            accelerator.device_placement = places

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        prepared: dict[str, Any] = super()._prepare_inputs(inputs)
        self._host_copies.remember(inputs, prepared)
        return prepared

    # The model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Do nothing, since `compile` moves only the shards to the device."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self.sharded

    def _compile(self) -> ShardedModel:
        return self._shard(self.model, self._example() if common.needs_example(self.spec) else None)

    def _shard(self, model: nn.Module, example: dict[str, Any] | None) -> ShardedModel:
        with self.accelerator.autocast():
            sharded = compile(
                model,
                self.spec,
                example=example,
                backend="inductor" if self.args.torch_compile else "eager",
                device=self.args.device,
                autograd=True,
                per_rank=True,
                broadcast_buffers=self.args.ddp_broadcast_buffers is not False,
                timeout=self.args.ddp_timeout,
            )
        sharded.forward = functools.partial(self._call, sharded)  # type: ignore[method-assign]
        return sharded

    def _call(self, sharded: ShardedModel, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._host_copies.substitute((args, kwargs))
        with self.accelerator.autocast():
            output = ShardedModel.forward(sharded, *args, **kwargs)
        return convert_to_fp32(output) if self.accelerator.native_amp else output

    def _first_batch(self) -> Any:
        if self.train_dataset is None and self.eval_dataset is None:
            raise CompileError("shardfx looks at a batch to plan. Give the Trainer an eval_dataset.")
        name = next(iter(self.eval_dataset)) if isinstance(self.eval_dataset, dict) else None
        with torch.random.fork_rng(devices=[]):
            loader = (
                self.get_eval_dataloader(name) if self.train_dataset is None else self.get_train_dataloader()
            )
            # Accelerate would take a loader of its own that is left unfinished for the one in use.
            return next(iter(getattr(loader, "base_dataloader", loader)))

    def _example(self) -> dict[str, Any]:
        """Return the inputs that a training step passes to the model."""
        batch = self._prepare_inputs(peek(self._first_batch, [self.train_dataset, self.eval_dataset]))
        items = self._get_num_items_in_batch([batch], self.args.device)
        self.model.train(self.is_in_train)
        _, args, kwargs = common.first_call(
            lambda: self.compute_loss(self.model, batch, num_items_in_batch=items), [self.model]
        )
        return dict(zip(positional_names(self.model, None, len(args)), args, strict=True)) | kwargs

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        self.accelerator.unscale_gradients()
        return self.sharded.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: torch.Tensor | None = None) -> torch.Tensor:
        if grad_norm is None:
            self.accelerator.unscale_gradients()
            return self.sharded.clip_grad_norm_(float("inf"))
        return grad_norm

    # Checkpoints

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            self.accelerator.wait_for_everyone()  # rank 0 may still be finishing an earlier run's checkpoint
        resume_from = trainer_checkpoints.to_resume_from(resume_from_checkpoint, self.args.output_dir)
        try:
            return super().train(resume_from, *args, **kwargs)
        finally:
            wait_for_previous(report=False)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        with self.sharded._world.consistency_check("saving a checkpoint"):
            wait_for_previous()
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        world, limit = self.sharded._world, self.args.save_total_limit
        with world.consistency_check("saving a checkpoint") as check:
            wait_for_previous()
            # Trainer saves the last step of an epoch twice. By then, that folder may be the only checkpoint.
            if self.args.should_save and folder != self._last_checkpoint:
                trainer_checkpoints.mark_incomplete(folder)
            check.payload = self._background_saves and self._checkpoint_can_finish_later()
        self._in_background, self._background_save = all(check.payloads), None
        # Trainer would delete older checkpoints before this one is complete.
        self.args.save_total_limit = None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit, self._in_background = limit, False
        self._last_checkpoint = folder
        # After this check, every rank has written its generators' state.
        with world.consistency_check("saving a checkpoint"):
            if self.args.should_save:
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.should_save:
            finish = functools.partial(
                trainer_checkpoints.finish, folder, limit, self.state.best_model_checkpoint
            )
            if self._background_save:
                self._background_save.when_committed(finish)
            else:
                finish()

    def _checkpoint_can_finish_later(self) -> bool:
        """The Hub's uploader and `on_save` callbacks read a checkpoint right away."""
        handlers = {type(callback).on_save for callback in self.callback_handler.callbacks}
        is_read = self.args.push_to_hub or not handlers <= {transformers.TrainerCallback.on_save}
        return not (is_read or self.args.save_only_model)

    def _exports_later(self) -> bool:
        """Return whether the folder's safetensors will be made from the finished sharded checkpoint."""
        return self._in_background and not adapted_modules(self.model)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if state_dict is not None or not self._is_sharded():
            super()._save(output_dir, state_dict)
            return
        folder = Path(output_dir or self.args.output_dir)
        if not self._exports_later():
            checkpoints.save_safetensors(folder, self.sharded)
        if self.is_world_process_zero():
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.should_save:
            Path(checkpoint_folder, trainer_checkpoints.INCOMPLETE).unlink(missing_ok=True)
        super()._push_from_checkpoint(checkpoint_folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        shards = Path(output_dir, SHARDS_FOLDER)
        self._background_save = checkpoints.save(
            shards,
            self.sharded,
            self.optimizer.optimizer,
            background=self._in_background,
            frozen=self._base_weights.must_save,
        )
        if self._background_save and self._exports_later() and self.is_world_process_zero():
            export = plan_export_from_checkpoint(locate(output_dir), self.sharded._shards, locate(shards))
            self._background_save.when_committed(export)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Sharded weights are loaded later, together with the optimizer's state."""
        if not checkpoints.has_checkpoint(Path(resume_from_checkpoint, SHARDS_FOLDER)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if checkpoints.has_checkpoint(shards := Path(checkpoint, SHARDS_FOLDER)):
            # Trainer restores the generators itself, after it has skipped the batches that it has seen.
            checkpoints.load(shards, self.sharded, self.optimizer.optimizer, generators=False)
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
            shard_optimizer(self.optimizer)

    def _load_best_model(self) -> None:
        if checkpoints.has_checkpoint(shards := Path(self.state.best_model_checkpoint, SHARDS_FOLDER)):
            checkpoints.load(shards, self.sharded, generators=False)
        else:
            super()._load_best_model()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer` with one more argument, `spec`."""
