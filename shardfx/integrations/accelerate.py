"""Accelerate's `Accelerator`, with a spec."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from shardfx.compiler.versions import require_supported

require_supported("accelerate")

import accelerate
import torch
from accelerate.data_loader import get_sampler
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import (
    DistributedType,
    DynamoBackend,
    broadcast_object_list,
    convert_to_fp32,
    gather_object,
    recursively_apply,
)
from torch import nn
from torch.utils.data import DataLoader

from shardfx.compiler.errors import CompileError
from shardfx.compiler.spec import load_spec
from shardfx.compiler.torch_private import unwrap_compiled
from shardfx.compiling import Example, compile
from shardfx.integrations import common
from shardfx.integrations.full_state import FullModelState, FullOptimizerState, gathered
from shardfx.model import ShardedModel


class DataShardAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Counts each data shard as one process.

    Tensor-parallel peers and the stages of a pipeline then load the same rows, and whatever is gathered or
    scaled by the number of processes comes out as under DDP.
    """

    indices: list[int]  # each rank's data shard

    @classmethod
    def convert(cls, accelerator: accelerate.Accelerator, indices: list[int]) -> None:
        """Change the class of an accelerator, since Trainer has no way to be given another one."""
        accelerator.__class__ = cls
        accelerator._set_data_shards(indices)

    def _set_data_shards(self, indices: list[int]) -> None:
        self.indices = indices
        if self.num_processes < len(indices):
            # Rank 0 would cut a batch for every rank.
            self.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return max(self.indices) + 1

    @property
    def process_index(self) -> int:
        return self.indices[self.state.process_index]  # type: ignore[no-any-return]

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        seed = data_loader.worker_init_fn
        # Peers must draw the same masks and augmentations.
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self.once_per_data_shard, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if not use_gather_object or self.indices == list(range(len(self.indices))):
            return super().gather_for_metrics(input_data, use_gather_object)
        by_rank, state = gather_object([input_data]), self.gradient_state
        items = list(itertools.chain(*self.once_per_data_shard(by_rank)))
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction not in ("mean", "max") and self.state.process_index not in self._first_ranks():
            tensor = recursively_apply(torch.zeros_like, tensor)
        return super().reduce(tensor, reduction, scale)

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        return accelerate.PartialState.split_between_processes(self, inputs, apply_padding)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inner = unwrap_compiled(model)
        return super().unwrap_model(
            inner.module if isinstance(inner, ShardedModel) else model, *args, **kwargs
        )

    def once_per_data_shard(self, gathered: Any) -> Any:
        """Drop the peers' rows from a gathered tensor or list, which has equally many from each rank."""
        count = len(gathered) // len(self.indices)
        parts = [gathered[rank * count : (rank + 1) * count] for rank in self._first_ranks()]
        return torch.cat(parts) if isinstance(gathered, torch.Tensor) else list(itertools.chain(*parts))

    def _first_ranks(self) -> list[int]:
        """Return the first rank of each data shard."""
        return [self.indices.index(index) for index in range(self.num_processes)]


class Accelerator(DataShardAccelerator):
    """`accelerate.Accelerator` whose `prepare` shards each model by `spec`.

    A loader's batch is that of one data shard, which tensor-parallel peers and the stages of a pipeline
    share. `example` is one call's inputs, which a pipeline, `tensor` and `memory` need.
    """

    _optimizers: list[Any]

    def __init__(
        self, *args: Any, spec: common.SpecLike, example: Example | None = None, **kwargs: Any
    ) -> None:
        self.spec, self._example = load_spec(spec), example
        super().__init__(*args, **kwargs)
        rivals = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
        if self.distributed_type in rivals or self.parallelism_config:
            raise CompileError(
                "The spec says how the model is split, so remove FSDP, DeepSpeed, Megatron-LM and "
                "parallelism_config from Accelerate's arguments and from its config file."
            )
        self._set_data_shards(common.data_shards(self.spec, self.state.num_processes))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not any(True for _ in model.parameters()):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if not isinstance(model, ShardedModel):
            timeout = self.init_handler and self.init_handler.timeout
            with self.autocast():
                model = compile(
                    model,
                    self.spec,
                    example=self._example,
                    backend="inductor"
                    if self.state.dynamo_plugin.backend == DynamoBackend.INDUCTOR
                    else "eager",
                    device=self.device,
                    autograd=True,
                    per_rank=True,
                    broadcast_buffers=not self.ddp_handler or self.ddp_handler.broadcast_buffers,
                    timeout=timeout.total_seconds() if timeout else 600.0,
                )
        if model not in self._models:
            self._models.append(model)
            if self.native_amp:
                model.forward = functools.partial(self._call_with_autocast, model)  # type: ignore[method-assign]
        return model

    def _call_with_autocast(self, model: ShardedModel, /, *args: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return convert_to_fp32(ShardedModel.forward(model, *args, **kwargs))

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        sampler = get_sampler(data_loader)
        # Accelerate makes the ranks shuffle alike only if it counts more than one process.
        if self.num_processes == 1 < len(self.indices) and getattr(sampler, "generator", False) is None:
            (seed,) = broadcast_object_list([torch.empty((), dtype=torch.int64).random_().item()])
            sampler.generator = torch.Generator().manual_seed(seed)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler and not prepared.split_batches:
            prepared.__class__, prepared.data_shards = _DataShardScheduler, self.num_processes
            prepared.split_batches = True  # with which the base class takes one step
        return prepared

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return full CPU tensors on each host's first rank, and an empty dict on the others."""
        state: dict[str, Any] = gathered(
            self.unwrap_model(model).state_dict(keep_vars=True), self.is_local_main_process
        )
        return state

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._full_optimizer_states():
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        def load_full_states(models: list[Any], folder: str) -> None:
            models[:] = [
                FullModelState(model) if isinstance(model, ShardedModel) else model for model in models
            ]

        # This hook runs after the script's own, which get the models themselves.
        with self._full_optimizer_states(), self.register_load_state_pre_hook(load_full_states):
            super().load_state(*args, **{"map_location": "cpu"} | kwargs)

    @contextlib.contextmanager
    def _full_optimizer_states(self) -> Iterator[None]:
        optimizers = self._optimizers
        self._optimizers = [
            FullOptimizerState(optimizer, self.is_local_main_process) for optimizer in optimizers
        ]
        try:
            yield
        finally:
            self._optimizers = optimizers


class _DataShardScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Steps once for each data shard, where the base class would step once for each rank."""

    data_shards: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            super().step(*args, **kwargs)
            return
        for _ in range(self.data_shards):
            # OneCycleLR raises past its last step.
            if (
                not hasattr(self.scheduler, "total_steps")
                or self.scheduler._step_count <= self.scheduler.total_steps
            ):
                super().step(*args, **kwargs)
