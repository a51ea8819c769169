"""The `Accelerator` of a Trainer in which several ranks may get the same samples."""

from __future__ import annotations

import functools
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import DataLoader

from shardfx.model import ShardedModel


class DataShardAccelerator(Accelerator):  # type: ignore[misc]
    """Counts each data shard as one process.

    Tensor-parallel peers and the stages of a pipeline then load the same rows, and whatever is gathered or
    scaled by the number of processes comes out as under DDP.
    """

    indices: list[int]  # each rank's data shard

    @classmethod
    def convert(cls, accelerator: Accelerator, indices: list[int]) -> None:
        """Trainer has no way to be given another class."""
        accelerator.__class__, accelerator.indices = cls, indices
        if accelerator.num_processes < len(indices):
            # Rank 0 would cut a batch for every rank.
            accelerator.dataloader_config.dispatch_batches = False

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
        def once(gathered: torch.Tensor) -> torch.Tensor:
            parts = gathered.tensor_split(len(self.indices))
            return torch.cat([parts[rank] for rank in self._holders()])

        return recursively_apply(once, super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object or self.num_processes == len(self.indices):
            return super().gather_for_metrics(input_data, use_gather_object)
        by_rank, state = gather_object([input_data]), self.gradient_state
        items = [item for rank in self._holders() for item in by_rank[rank]]
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def unwrap_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(
            model.module if isinstance(model, ShardedModel) else model, *args, **kwargs
        )

    def _holders(self) -> list[int]:
        """A rank for each data shard."""
        return [self.indices.index(index) for index in range(self.num_processes)]
