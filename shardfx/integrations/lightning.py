"""A Lightning strategy.

A LightningModule's steps log, branch and keep state, so they stay eager. What is compiled is each call that a
step makes of a submodule with parameters, and autograd joins those calls to the code around them.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import inspect
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from shardfx.compiler.versions import require_supported

require_supported("lightning")

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.distributed.tensor import DTensor

from shardfx import checkpoints
from shardfx.compiler.capture.call import positional_names
from shardfx.compiler.capture.on_host import OnHost
from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.spec import load_spec
from shardfx.compiler.torch_private import own_parameters, redirect_calls
from shardfx.integrations import common
from shardfx.model import ShardedModel, compile

_STEPS = {
    TrainerFn.FITTING: ("fit_loop", "training_step"),
    TrainerFn.VALIDATING: ("validate_loop", "validation_step"),
    TrainerFn.TESTING: ("test_loop", "test_step"),
    TrainerFn.PREDICTING: ("predict_loop", "predict_step"),
}


class _Network(nn.Module):
    """The parts of a LightningModule that have parameters, under their names. It calls one of them."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        vars(self).update(_parameters=own_parameters(module))
        for name, child in module.named_children():
            if any(True for _ in child.parameters()):
                self.add_module(name, child)
        self.callee, self.positional = "", list[str]()

    def aim(self, callee: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Choose the next call. Gives its inputs under the callee's names, which the spec goes by."""
        self.callee = callee
        self.positional = positional_names(self.get_submodule(callee), None, len(args))
        return dict(zip(self.positional, args, strict=True), **kwargs)

    def forward(self, /, **inputs: Any) -> Any:
        return self.get_submodule(self.callee)(*[inputs.pop(name) for name in self.positional], **inputs)


class ShardfxStrategy(DDPStrategy):
    """Shards a LightningModule by `spec`, whose patterns go by the LightningModule's names.

    A loader's batch is the rows of a data shard, which tensor-parallel peers and the stages of a pipeline
    share. A checkpoint is a folder. Other arguments, such as `timeout`, are `DDPStrategy`'s.
    """

    strategy_name = "shardfx"

    def __init__(
        self, spec: common.SpecLike, *, backend: Literal["eager", "inductor"] = "eager", **options: Any
    ) -> None:
        super().__init__(**options)
        if self._ddp_kwargs or self._start_method != "popen":
            raise CompileError(f"ShardfxStrategy takes no {next(iter(self._ddp_kwargs), 'start_method')}.")
        self.spec, self._backend = load_spec(spec), backend
        self._compiled: tuple[pl.LightningModule, ShardedModel] | None = None
        self._callees: dict[nn.Module, str] = {}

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

    # The model

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if self._compiled is None or self._compiled[0] is not self._module:
            self.precision_plugin.convert_module(self._module)
            self._compiled = self._module, self._compile(trainer)
            self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _compile(self, trainer: pl.Trainer) -> ShardedModel:
        network = _Network(self._module)
        self._callees = {
            it: name for name, it in network.named_modules() if name and any(True for _ in it.parameters())
        }
        with self.precision_plugin.forward_context():
            return compile(
                network,
                self.spec,
                example=self._example(trainer, network) if common.needs_example(self.spec) else None,
                backend=self._backend,
                device=self.root_device,
                local_inputs=True,
                autograd=True,
                timeout=self._timeout.total_seconds() if self._timeout else 600.0,
            )

    def _example(self, trainer: pl.Trainer, network: _Network) -> dict[str, Any]:
        """What the first step passes to the first submodule that it calls."""
        assert trainer.state.fn is not None
        loop, step = _STEPS[trainer.state.fn]
        with isolate_rng():
            loaders = getattr(trainer, loop)._data_source.dataloader()
            batch, _, _ = next(
                iter(CombinedLoader(loaders, "min_size" if loop == "fit_loop" else "sequential"))
            )
            batch = self._module._apply_batch_transfer_handler(
                self._module._on_before_batch_transfer(batch), torch.device("cpu")
            )
            batch = self.precision_plugin.convert_input(batch)
            method = getattr(self._module, step)
            arguments = (batch, 0)[: len(inspect.signature(method).parameters)]
            with OnHost():  # where the weights still are, whatever `self.device` says
                callee, args, kwargs = common.first_call(lambda: method(*arguments), self._callees)
        # The ranks' first batches may differ, since no sampler is in place yet.
        return self.broadcast(network.aim(self._callees[callee], args, kwargs))

    def _call(self, callee: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with redirect_calls(dict.fromkeys(self._callees)):
            if not isinstance(next(callee.parameters()), DTensor):  # inside `unsharded`
                return callee(*args, **kwargs)
            network = self.sharded.module
            assert isinstance(network, _Network)
            return self.sharded(**network.aim(self._callees[callee], args, kwargs))

    def _compiling_calls(self) -> contextlib.AbstractContextManager[None]:
        return redirect_calls({it: functools.partial(self._call, it) for it in self._callees})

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
        """The shards stay on their device, where Lightning would move them to the CPU."""
        for plugin in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert plugin is not None
            plugin.teardown()

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Only what is not sharded, such as the state of metrics."""
        sharded = self.sharded.state_dict()
        return {key: value for key, value in self._module.state_dict().items() if key not in sharded}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        # Inside the same checkpoint, so that a kill cannot leave new weights with an old step count.
        torch.save(checkpoint, rest := io.BytesIO())
        checkpoints.save(
            self.broadcast(filepath),
            self.sharded,
            self.optimizers if "optimizer_states" in checkpoint else None,
            {"lightning": base64.b64encode(rest.getvalue()).decode()},
            frozen=not common.trains_adapters(self._module),
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """A folder is ours. A file is from another strategy, and has whole tensors."""
        path = self.broadcast(checkpoint_path)
        if not Path(path).is_dir():
            return super().load_checkpoint(path, weights_only)
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        extra = checkpoints.load(path, self.sharded, self.optimizers if is_fitting else None)
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise RunError(f"{path} was not saved by ShardfxStrategy. Read it with shardfx.load.")
        rest = io.BytesIO(base64.b64decode(extra["lightning"]))
        checkpoint: dict[str, Any] = torch.load(rest, "cpu", weights_only=weights_only is not False)
        return checkpoint | {"sharded": True}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict and "sharded" not in checkpoint)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if "sharded" not in checkpoint:
            super().load_optimizer_state_dict(checkpoint)
            for optimizer in self.optimizers:
                common.shard_state(optimizer)
