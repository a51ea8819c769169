"""The sharded model that `compile` returns."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.torch_private import hidden_from_dynamo
from shardfx.eager.calls import EagerCalls
from shardfx.initializing import init_shards
from shardfx.plans import Plan
from shardfx.profiling import profile
from shardfx.profiling.report import Profile
from shardfx.runtime.cluster import uneven_batches
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model import gather, gradients, init_weights, unsharded
from shardfx.runtime.model.misuse import refuse_backward
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.model.wrapper import ModelWrapper
from shardfx.steps.autograd import differentiable_call
from shardfx.steps.calls import RunsEagerly, Steps

Batch = TypeVar("Batch")


class ShardedModel(ModelWrapper):
    """A model whose calls run across all ranks. Every rank must make the same calls, in the same order.

    Its parameters, buffers, submodules and other attributes are the model's own, under the same names.
    """

    def __init__(
        self,
        steps: Steps,
        shard_again: Callable[[int | None], Steps],
        unpickle: Callable[[nn.Module], ShardedModel],
    ) -> None:
        # First, so that they stay on the wrapper even if the model has attributes of these names.
        self._steps, self._shard_again, self._unpickle = steps, shard_again, unpickle
        super().__init__(steps.shards.model)

    @property
    def _shards(self) -> Shards:
        return self._steps.shards

    @property
    def _world(self) -> World:
        return self._steps.shards.world

    @functools.cached_property
    def _eager(self) -> EagerCalls:
        return EagerCalls(self._steps)

    @hidden_from_dynamo
    def forward_backward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run forward and backward, add the gradients to `.grad`, and return the loss, or `(loss, aux)`."""
        result, shards = self._call("forward_backward", "train", args, kwargs)
        gradients.accumulate(self._shards, shards)
        return result

    @hidden_from_dynamo
    def value_and_grad(
        self, params: Mapping[str, torch.Tensor], /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, torch.Tensor | None]]:
        """Return the loss and the gradients at `params`, a dict like `dict(named_parameters())`.

        No parameter, `.grad` or buffer changes. The gradient is None for a parameter that is frozen, unused,
        or stored on another stage.
        """
        if not isinstance(params, Mapping):
            raise RunError(
                f"value_and_grad first takes dict(sharded.named_parameters()), not a {type(params).__name__}."
            )
        result, shards = self._call("value_and_grad", "train", args, kwargs, params)
        stored = gradients.stage_gradients(self._shards, shards)
        return result, {name: stored.get(name) for name in params}

    @hidden_from_dynamo
    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the loss, or `(loss, aux)`, with no backward. Call `eval()` first to turn off dropout."""
        return self._call("evaluate", "evaluate", args, kwargs)[0]

    @hidden_from_dynamo
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output. It has a backward only if the model was compiled with `autograd`."""
        with contextlib.suppress(RunsEagerly):
            if self._steps.inputs.per_rank and not torch.is_grad_enabled():
                return self._steps.infer("the forward call", args, kwargs)
            if self._steps.compiler.options.autograd:
                return differentiable_call(self._steps, args, kwargs)
            return self._call("the forward call", "forward", args, kwargs)[0]
        mode: Mode = "autograd" if torch.is_grad_enabled() else "forward"
        return self._eager.call("the forward call", mode, args, kwargs)[0]

    def _call(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        params: Mapping[str, torch.Tensor] | None = None,
    ) -> tuple[Any, dict[str, torch.Tensor | None]]:
        with contextlib.suppress(RunsEagerly):
            run = self._steps.forward(name, mode, args, kwargs, params)
            results, shards = run.forward()
            gradients = {port.name: shard for port, shard in shards.items()}
            return run.rebuild(list(map(refuse_backward, results))), gradients
        return self._eager.call(name, mode, args, kwargs, params)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the gradients' norm over all ranks to `max_norm`, and return the norm before clipping."""
        return gradients.clip(self._shards, max_norm, norm_type)

    def full_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """Return the state dict with full tensors on the CPU. With `rank`, other ranks get an empty dict."""
        return gather.full_state_dict(self._shards, rank)

    def full_grads(self, rank: int | None = None) -> dict[str, torch.Tensor | None]:
        """Return each parameter's full gradient on the CPU, or None. `rank` is as in `full_state_dict`."""
        return gather.full_grads(self._shards, rank)

    def unsharded(
        self, rank: int | None = None, write_back: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Return a context that yields the model with full, plain parameters. Every rank must enter it.

        Args:
            rank: Only this rank gets the model, and the others get None.
            write_back: Keep changes made inside the context. After a change of structure, make a new
                optimizer.
        """
        return unsharded.unsharded(self._shards, rank, write_back, self._shard_anew)

    def _shard_anew(self) -> None:
        counter, self._steps = self._steps.counter, self._shard_again(self._steps.seed)
        self._steps.counter = counter
        vars(self).pop("_eager", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelWrapper:
        """Return a wrapper around a copy of the model, which has shards of its own and runs eagerly."""
        return ModelWrapper(copy.deepcopy(self._model, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Unpickling compiles the model again with the same spec and options, so all ranks must do it."""
        return self._unpickle, (self._model,)

    def init_weights(self, fn: Callable[[nn.Module], object], seed: int = 0, sharded: bool = False) -> None:
        """Initialize as `torch.manual_seed(seed); model.apply(fn)` does, with few full tensors in memory.

        With `sharded`, each rank draws only its shards, on its device. The values are then the same under
        every spec, but are not those of torch's generator.
        """
        (init_shards if sharded else init_weights.init_weights)(self._shards, fn, seed)

    def profile(self, hardware: Hardware | str | None = None) -> contextlib.AbstractContextManager[Profile]:
        """Return a context that measures the calls inside it, and yields a report. Every rank must enter it.

        The report's planned times are for `hardware`, and by default for the figures that `compile` assumed.
        """
        return profile(self._world, hardware, self._steps.compiler.options.backend.fused)

    def join(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield this rank's batches, then empty ones until all ranks have run out. Needs `local_inputs`."""
        if not self._steps.inputs.local:
            raise RunError("join is for ranks that load their own batches. Compile with local_inputs=True.")
        return uneven_batches.join(self._world, batches, self._batch_dims)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As under DDP: calls in this context do not all-reduce replicated gradients until a later call does.

        In the global view, and for gradients that `fsdp` shards, every backward reduces, to the same sum.
        """
        before, self._steps.syncs = self._steps.syncs, not self._steps.inputs.per_rank
        try:
            yield
        finally:
            self._steps.syncs = before

    @property
    def require_backward_grad_sync(self) -> bool:
        """As under DDP: setting this to False has the effect of entering `no_sync`."""
        return self._steps.syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._steps.syncs = bool(syncs) or not self._steps.inputs.per_rank

    @property
    def module(self) -> nn.Module:
        """The model, as under DDP. Without `autograd`, its own child of this name comes first."""
        model = self._shards.model
        return (
            model
            if self._steps.compiler.options.autograd
            else dict(model.named_children()).get("module", model)
        )

    @property
    def data_shard(self) -> tuple[int, int]:
        """This rank's data shard and the number of data shards: a sampler's `rank` and `num_replicas`."""
        return self._steps.inputs.index, self._steps.inputs.count

    @property
    def plan(self) -> Plan:
        """The plan of the latest compile of `forward_backward` or, while there is none, of any call.

        For a model with eager modules, it is the plan of the largest compiled one.
        """
        if self._steps.refusals and (plan := self._eager.modules.plan):
            return plan
        latest = self._steps.cache.latest
        if not latest:
            raise RunError(
                "Nothing is compiled yet. Make a call first, or pass `example` to shardfx.compile."
            )
        return (latest.get("train") or list(latest.values())[-1]).executable.plan

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load shards, as `state_dict` returns them, or full tensors, of which each rank keeps its shard."""
        if assign:
            raise RunError(
                "assign=True would replace the sharded parameters. Leave it out, to copy the values."
            )
        return self._shards.model.load_state_dict(self._shards.shard_state_dict(state_dict), strict)

    def _batch_dims(self, batch: Any) -> dict[int, int | None]:
        """Return each tensor's batch dim by its id, if `batch` is passed as `**batch` or `*batch`."""
        args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
        if not isinstance(args, tuple | list):
            return {}
        call = self._steps.compiler.bind("train", args, kwargs)
        dims = dict(self._steps.inputs.batch_dims(call))
        return {id(tensor): dims.get(name) for name, tensor in call.tensors.items()}
