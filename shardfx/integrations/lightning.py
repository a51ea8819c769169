"""A Lightning strategy.

A LightningModule's steps log, branch and keep state, so they stay eager. What is compiled is each call that a
step makes of a submodule with parameters, and autograd joins those calls to the code around them.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from shardfx.compiler.versions import require_supported

require_supported("lightning")

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.distributed.tensor import DTensor
from torchmetrics.utilities.distributed import gather_all_tensors

from shardfx import checkpoints
from shardfx.compiler.capture.call import positional_names
from shardfx.compiler.capture.on_host import OnHost
from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.spec import load_spec
from shardfx.compiler.torch_private import own_parameters, redirect_calls
from shardfx.compiling import compile
from shardfx.integrations import common, pickling
from shardfx.integrations.base_weights import BaseWeights
from shardfx.integrations.batches import HostCopies, peek
from shardfx.model import ShardedModel
from shardfx.runtime.checkpoint import load as loading
from shardfx.runtime.checkpoint import save as saving
from shardfx.runtime.checkpoint.background import wait_for_previous
from shardfx.runtime.checkpoint.storage import locate
from shardfx.runtime.model.optimizers import shard_optimizer

_FOLDER_KEY = "shardfx_folder"  # in a loaded checkpoint, if this strategy saved it
_STEPS = {
    TrainerFn.FITTING: ("fit_loop", "training_step"),
    TrainerFn.VALIDATING: ("validate_loop", "validation_step"),
    TrainerFn.TESTING: ("test_loop", "test_step"),
    TrainerFn.PREDICTING: ("predict_loop", "predict_step"),
}


class _Network(nn.Module):
    """The submodules of a LightningModule that have parameters, under their names. It calls one of them."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        vars(self).update(_parameters=own_parameters(module))
        for name, child in module.named_children():
            if any(True for _ in child.parameters()):
                self.add_module(name, child)
        self.callee, self.positional = "", list[str]()

    def prepare_call(self, callee: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Select the submodule to call next, and return its inputs under the names that the spec uses."""
        self.callee = callee
        self.positional = positional_names(self.get_submodule(callee), None, len(args))
        return dict(zip(self.positional, args, strict=True), **kwargs)

    def forward(self, /, **inputs: Any) -> Any:
        return self.get_submodule(self.callee)(*[inputs.pop(name) for name in self.positional], **inputs)


class ShardfxStrategy(DDPStrategy):
    """Shards a LightningModule by `spec`, whose patterns match the LightningModule's own names.

    The loader's batch size is per data shard: tensor-parallel ranks and the stages of a pipeline get the same
    samples. A checkpoint is a folder, which `ModelCheckpoint` writes while training goes on unless
    `background_saves` is False. Other arguments, such as `timeout`, are `DDPStrategy`'s.
    """

    strategy_name = "shardfx"

    def __init__(
        self,
        spec: common.SpecLike,
        *,
        backend: Literal["eager", "inductor"] = "eager",
        background_saves: bool = True,
        **options: Any,
    ) -> None:
        self._broadcast_buffers = options.pop("broadcast_buffers", True)
        super().__init__(**options)
        if self._ddp_kwargs or self._start_method != "popen":
            raise CompileError(f"ShardfxStrategy takes no {next(iter(self._ddp_kwargs), 'start_method')}.")
        self.spec, self._backend = load_spec(spec), backend
        self._compiled: tuple[pl.LightningModule, ShardedModel] | None = None
        self._callees: dict[nn.Module, str] = {}
        self._background_saves = background_saves
        self._background_save: checkpoints.BackgroundSave | None = None
        self._host_copies = HostCopies()

    @property
    def sharded(self) -> ShardedModel:
        """The LightningModule's parameters and the submodules that have any, as a sharded model."""
        if self._compiled is None:
            raise RunError("Nothing is sharded until the trainer fits, validates, tests or predicts.")
        return self._compiled[1]

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Data

    @functools.cached_property
    def _indices(self) -> list[int]:
        return common.data_shards(self.spec, self.world_size)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": max(self._indices) + 1, "rank": self._indices[self.global_rank]}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """A logged sum counts each data shard once. Lightning's votes pass a `ReduceOp`, and count ranks."""
        if isinstance(tensor, torch.Tensor) and isinstance(reduce_op, str) and reduce_op == "sum":
            tensor = tensor.clone() * (
                self._indices.index(self._indices[self.global_rank]) == self.global_rank
            )
        return super().reduce(tensor, group, reduce_op)

    @functools.cached_property
    def _counterparts(self) -> list[int]:
        """For each data shard, the rank whose position in that shard equals this rank's in its own."""
        shards = [
            [rank for rank, index in enumerate(self._indices) if index == shard]
            for shard in range(max(self._indices) + 1)
        ]
        place = shards[self._indices[self.global_rank]].index(self.global_rank)
        return [ranks[place] for ranks in shards]

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        """Stack one tensor for each data shard, unless `group` is one of the caller's own."""
        gathered = super().all_gather(tensor, group, sync_grads)
        return gathered[self._counterparts] if _is_everyone(group) else gathered

    def _sync_metrics_by_data_shard(self) -> None:
        """Have the torchmetrics of the module and of the callbacks count each data shard once."""
        if len(self._counterparts) == self.world_size:
            return
        owners: list[Any] = [self._module, *self._module.trainer.callbacks]  # type: ignore[attr-defined]
        values = [*owners, *(value for owner in owners for value in vars(owner).values())]
        for metric in _metrics_in(values):
            if metric.dist_sync_fn is None:
                metric.dist_sync_fn = functools.partial(_gather_from, self._counterparts)

    def on_train_start(self) -> None:
        self._sync_metrics_by_data_shard()

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        moved = super().batch_to_device(batch, device, dataloader_idx)
        self._host_copies.remember(batch, moved)
        return moved

    # The model

    def setup(self, trainer: pl.Trainer) -> None:
        self._shard_module(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard_module(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if self._compiled is None or self._compiled[0] is not self._module:
            self.precision_plugin.convert_module(self._module)
            self._compiled = self._module, self._compile(trainer)
            self._base_weights = BaseWeights(self.sharded._shards)
            self.model_to_device()

    def _compile(self, trainer: pl.Trainer) -> ShardedModel:
        network = _Network(self._module)
        self._callees = {
            callee: name
            for name, callee in network.named_modules()
            if name and any(True for _ in callee.parameters())
        }
        with self.precision_plugin.forward_context():
            return compile(
                network,
                self.spec,
                example=self._example(trainer, network) if common.needs_example(self.spec) else None,
                backend=self._backend,
                device=self.root_device,
                autograd=True,
                per_rank=True,
                broadcast_buffers=self._broadcast_buffers,
                timeout=self._timeout.total_seconds() if self._timeout else 600.0,
            )

    def _example(self, trainer: pl.Trainer, network: _Network) -> dict[str, Any]:
        """Return the inputs that the first step passes to the first submodule that it calls."""
        assert trainer.state.fn is not None
        loop, step = _STEPS[trainer.state.fn]
        with isolate_rng():
            loaders = getattr(trainer, loop)._data_source.dataloader()
        combined = CombinedLoader(loaders, "min_size" if loop == "fit_loop" else "sequential")

        def first_batch() -> Any:
            with isolate_rng():
                return next(iter(combined))[0]

        with isolate_rng():
            batch = peek(first_batch, [getattr(loader, "dataset", None) for loader in combined.flattened])
            batch = self._module._apply_batch_transfer_handler(
                self._module._on_before_batch_transfer(batch), torch.device("cpu")
            )
            batch = self.precision_plugin.convert_input(batch)
            method = getattr(self._module, step)
            arguments = (batch, 0)[: len(inspect.signature(method).parameters)]
            with OnHost():  # where the weights still are, whatever `self.device` says
                callee, args, kwargs = common.first_call(lambda: method(*arguments), self._callees)
        # The ranks' first batches may differ, since no sampler is in place yet.
        return self.broadcast(network.prepare_call(self._callees[callee], args, kwargs))

    def _call(self, callee: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with redirect_calls(dict.fromkeys(self._callees)):
            if not isinstance(next(callee.parameters()), DTensor):  # inside `unsharded`
                return callee(*args, **kwargs)
            network = self.sharded.module
            assert isinstance(network, _Network)
            inputs = network.prepare_call(self._callees[callee], args, kwargs)
            return self.sharded(**self._host_copies.substitute(inputs))

    def _compiling_calls(self) -> contextlib.AbstractContextManager[None]:
        return redirect_calls({callee: functools.partial(self._call, callee) for callee in self._callees})

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiling_calls():
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiling_calls():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiling_calls():
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._compiling_calls():
            return super().predict_step(*args, **kwargs)

    def teardown(self) -> None:
        """Tear down the plugins, but leave the shards on their device. Lightning would move them."""
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert plugin is not None
            plugin.teardown()
        wait_for_previous()

    # Checkpoints

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """`save_checkpoint` saves the optimizers by their parameters' names instead."""
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # Lightning's own state goes into the same checkpoint, so a kill cannot leave it behind the weights.
        pickled, tensors = pickling.dumps(checkpoint)
        path, background = self.broadcast(
            (filepath, self._background_saves and _can_finish_later(self._module.trainer, filepath))
        )
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        self._background_save = saving.save(
            os.fspath(path),
            checkpoints.job_of("save", self.sharded, optimizers),
            {"lightning": pickled, "tensors": tensors},
            keep_frozen=self._base_weights.must_save,
            check_copies=True,
            in_background=background,
            extra_per_rank=False,
        )

    def remove_checkpoint(self, filepath: Any) -> None:
        """Keep an older checkpoint until the one that replaces it is complete."""
        remove = functools.partial(super().remove_checkpoint, filepath)
        if self._background_save:
            self._background_save.when_committed(remove)
        else:
            remove()

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Load a folder that this strategy saved, or a file with full tensors from another strategy."""
        wait_for_previous()
        location = locate(checkpoint_path)
        is_folder = self.is_global_zero and not location.is_file() and bool(location.names())
        path, is_folder = self.broadcast((os.fspath(checkpoint_path), is_folder))
        if not is_folder:
            return super().load_checkpoint(path, weights_only)
        # Lightning restores the module and its callbacks before `setup`.
        self._shard_module(self._module.trainer)
        extra = checkpoints.load(path, self.sharded, generators=False)
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise RunError(f"{path} was not saved by ShardfxStrategy. Read it with shardfx.load.")
        is_from_0_1 = "tensors" not in extra
        pickled = base64.b64decode(extra["lightning"]) if is_from_0_1 else extra["lightning"]
        checkpoint: dict[str, Any] = pickling.loads(
            pickled, extra.get("tensors", []), weights_only is not False
        )
        if is_from_0_1:  # which left the sharded model's tensors out of the state dict
            checkpoint["state_dict"] = self.sharded.state_dict() | checkpoint["state_dict"]
        return checkpoint | {_FOLDER_KEY: path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with self._base_weights.ignoring_writes() if _FOLDER_KEY in checkpoint else contextlib.nullcontext():
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning calls this last, when callbacks have restored the optimizers' parameter groups."""
        if _FOLDER_KEY in checkpoint:
            job = checkpoints.job_of("load", self.sharded, self.optimizers)
            loading.load(checkpoint[_FOLDER_KEY], job, generators=True, check_frozen=False, weights=False)
        else:
            super().load_optimizer_state_dict(checkpoint)
            for optimizer in self.optimizers:
                shard_optimizer(optimizer)


def _is_everyone(group: Any) -> bool:
    return group is None or group is torch.distributed.group.WORLD


def _gather_from(ranks: list[int], tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    gathered = gather_all_tensors(tensor, group)
    return [gathered[rank] for rank in ranks] if _is_everyone(group) else gathered


def _metrics_in(values: Iterable[object]) -> Iterator[torchmetrics.Metric]:
    for value in values:
        if isinstance(value, nn.Module):
            yield from (module for module in value.modules() if isinstance(module, torchmetrics.Metric))
        elif isinstance(value, list | tuple | dict):
            yield from _metrics_in(value.values() if isinstance(value, dict) else value)


def _can_finish_later(trainer: pl.Trainer, path: Any) -> bool:
    """Return whether `ModelCheckpoint` is saving to `path`, and nothing will read the folder right away."""
    savers: list[Any] = list(trainer.checkpoint_callbacks)
    are_stock = all(type(saver) is ModelCheckpoint for saver in savers)
    if trainer.state.status != TrainerStatus.RUNNING or not are_stock:
        return False
    is_own = any(
        path in (saver.best_model_path, saver.last_model_path, *saver.best_k_models) for saver in savers
    )
    is_last = (
        trainer.should_stop
        or trainer.global_step == trainer.max_steps
        or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs)
    )
    # Where a name can repeat, ModelCheckpoint looks at the folder to choose a new one.
    names = {(saver.dirpath, saver.filename) for saver in savers if "{step" in (saver.filename or "{step}")}
    is_linked = any(saver.save_last == "link" for saver in savers)
    is_uploaded = any(type(logger) not in (CSVLogger, TensorBoardLogger) for logger in trainer.loggers)
    return is_own and len(names) == len(savers) and not (is_last or is_linked or is_uploaded)
