"""An optimizer whose step runs once for each parameter, on that parameter's owner."""

from __future__ import annotations

import base64
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError, warn
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import hidden_from_dynamo
from shardfx.runtime.model.reads import allow_lone_saves
from shardfx.runtime.model.tensor import ShardedTensor, as_parameter, has_sharding, laid_out_like
from shardfx.runtime.model.writes import compare_lineages
from shardfx.runtime.optimizer.owners import choose_owners, gather_to_owners, scatter_from_owners, update_cost
from shardfx.runtime.optimizer.state import OwnedState, split
from shardfx.runtime.optimizer.subsets import describe_settings, step_subset, why_inseparable

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)
_CALL = "the optimizer's step"


def distribute_optimizer(cls: type[_Optimizer], params: Iterable[Any], /, **options: Any) -> _Optimizer:
    """Return `cls(params, **options)`, in which one rank updates each parameter, as a full tensor.

    This is for optimizers that need full matrices, such as Muon. Otherwise every rank repeats their work.
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise RunError(
            f"distribute_optimizer takes an optimizer's class, not a {type(cls).__name__}. Call it like "
            "distribute_optimizer(torch.optim.Muon, params, lr=0.02)."
        )
    if isinstance(params, Tensor) or not (params := list(map(_listed, params))):
        return cls(params, **options)  # which raises torch's own error
    groups = [dict(group) if isinstance(group, dict) else group for group in params]  # which `cls` may edit
    if reason := why_inseparable(cls, params, options):
        optimizer = cls(groups, **options)
        warn(f"{cls.__name__} is not distributed, because {reason}. Every rank will repeat its work.")
        return optimizer
    distributed: _Optimizer = _subclass(cast(Any, cls))(groups, **options)
    return distributed


def _listed(group: Any) -> Any:
    """Return the group with its parameters in a list, since the trial would use up a generator."""
    if not isinstance(group, dict) or isinstance(group["params"], set):
        return group
    params = group["params"]
    return group | {"params": [params] if isinstance(params, Tensor) else list(params)}


@functools.cache
def _subclass(cls: type[Optimizer]) -> Any:
    # The same name, so that a checkpoint loads with or without `distribute_optimizer`.
    return type(cls.__name__, (DistributedOptimizer, cls), {"_undistributed": cls})


class DistributedOptimizer:
    """A mixin that overrides only `step` of the user's class. The other methods see the sharded tensors."""

    _undistributed: ClassVar[type[Optimizer]]

    @functools.cached_property
    def distribution(self) -> Distribution:
        return Distribution()

    @hidden_from_dynamo
    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.distribution.step(self._undistributed, self)
        return loss


class Distribution:
    """The owners of one optimizer's parameters, and the steps that they take."""

    def __init__(self) -> None:
        self._owners: dict[ShardedTensor, int] = {}
        self._totals: list[float] = []  # the cost that each rank has been assigned
        self._state: OwnedState

    def owners(self, optimizer: Optimizer) -> dict[ShardedTensor, int]:
        """Return the owner of each sharded parameter, after choosing one for those that are new."""
        owners = {}
        for group in optimizer.param_groups:
            sharded = [parameter for parameter in group["params"] if isinstance(parameter, ShardedTensor)]
            if new := [parameter for parameter in sharded if parameter not in self._owners]:
                if not self._totals:
                    world = new[0].sharding.grid.world
                    self._totals, self._state = [0.0] * world.size, OwnedState(world)
                costs = [update_cost(parameter.shape) * parameter.requires_grad for parameter in new]
                self._owners.update(zip(new, choose_owners(costs, self._totals), strict=True))
            owners.update({parameter: self._owners[parameter] for parameter in sharded})
        return owners

    def keep_on_owner(self, optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> Any:
        """Return a value of the parameter's state that all ranks have, with its tensors only on the owner."""
        if not isinstance(parameter, ShardedTensor) or parameter.sharding.grid.world.size == 1:
            return value
        owner = self._owners[parameter] if parameter in self._owners else self.owners(optimizer)[parameter]
        return self._state.publish(f"{parameter.sharding.name}.{key}", owner, *split(value))

    def step(self, cls: type[Optimizer], optimizer: Optimizer) -> None:
        owners = self.owners(optimizer) if self._has_peers(optimizer) else {}
        # Parameters from outside the sharded models are updated on every rank.
        substitutes = {p: p for group in optimizer.param_groups for p in group["params"] if p not in owners}
        states = {p: optimizer.state[p] for p in substitutes if p in optimizer.state}
        if not owners:
            step_subset(cls, optimizer, substitutes, states)
            optimizer.state.update(states)
            return
        # A trainable parameter without a gradient goes too, since some optimizers still decay it.
        owners = {p: owner for p, owner in owners.items() if p.requires_grad or p.grad is not None}
        world = self._state.grid.world
        with torch.no_grad():
            gradients = {p: _gradient_shard(p, p.grad) for p in owners if p.grad is not None}
            self._check(optimizer, owners, gradients)
            for parameter in filter(optimizer.state.__contains__, owners):
                if (state := self._state.on_owner(owners[parameter], optimizer.state[parameter])) is not None:
                    states[parameter] = state
            with world.abort_on_error(_CALL):
                substitutes |= self._gather(owners, gradients)
        with world.consistency_check(_CALL) as check:
            step_subset(cls, optimizer, substitutes, states)
            owned_states = {index: split(states[p]) for index, p in enumerate(owners) if p in states}
            check.payload = [
                (index, base64.b64encode(pickled).decode()) for index, (pickled, _) in owned_states.items()
            ]
        self._state.grid.count_call()
        optimizer.state.update({p: state for p, state in states.items() if p not in owners})
        owned = list(owners.items())
        with torch.no_grad(), world.abort_on_error(_CALL):
            for parameter in filter(substitutes.__contains__, owners):
                substitutes[parameter].grad = None  # which makes room for the buffers
            scatter_from_owners(world, [(p, owner, substitutes.get(p)) for p, owner in owners.items()])
            for index, pickled in sorted(dict(itertools.chain(*check.payloads)).items()):
                parameter, owner = owned[index]
                tensors = owned_states[index][1] if index in owned_states else []
                optimizer.state[parameter] = self._state.publish(
                    parameter.sharding.name, owner, base64.b64decode(pickled), tensors
                )
        allow_lone_saves(optimizer)

    @staticmethod
    def _has_peers(optimizer: Optimizer) -> bool:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return any(isinstance(p, ShardedTensor) and p.sharding.grid.world.size > 1 for p in parameters)

    def _check(
        self,
        optimizer: Optimizer,
        owners: dict[ShardedTensor, int],
        gradients: dict[ShardedTensor, ShardedTensor],
    ) -> None:
        """Raise unless the ranks would take the same step. Otherwise only the owner's would count."""
        grid = self._state.grid
        with grid.world.consistency_check(_CALL) as check:
            tensors, steps = dict[str, ShardedTensor](), describe_settings(optimizer)
            for index, (parameter, owner) in enumerate(owners.items()):
                name = parameter.sharding.name
                name += f" (parameter {index})" * (name in tensors)  # another model may have the same names
                steps[name] = f"{'a' if parameter in gradients else 'no'} gradient and owner {owner}"
                related: dict[str, Any] = {name: parameter, f"{name}.grad": gradients.get(parameter)}
                state = tensors_in(optimizer.state.get(parameter))
                related |= {
                    f"the optimizer's state {number} of {name}": tensor for number, tensor in enumerate(state)
                }
                tensors |= {key: value for key, value in related.items() if isinstance(value, ShardedTensor)}
            advice = "Give all ranks the same parameters, and call zero_grad and the scheduler on every rank."
            check.require("would take different optimizer steps", advice, steps)
            compare_lineages(check, grid, tensors)

    def _gather(
        self, owners: dict[ShardedTensor, int], gradients: dict[ShardedTensor, ShardedTensor]
    ) -> dict[Tensor, Tensor]:
        """Return a full, plain parameter with its gradient for each parameter that this rank owns."""
        shards = [*owners.items(), *((gradient, owners[p]) for p, gradient in gradients.items())]
        full_tensors = gather_to_owners(self._state.grid.world, shards)
        substitutes: dict[Tensor, Tensor] = {
            parameter: as_parameter(full, parameter)
            for parameter, full in zip(owners, full_tensors, strict=False)
            if full is not None
        }
        for parameter, full in zip(gradients, full_tensors[len(owners) :], strict=True):
            if full is not None:
                substitutes[parameter].grad = full
        return substitutes


def _gradient_shard(parameter: ShardedTensor, gradient: Tensor) -> ShardedTensor:
    """Return the gradient sharded like its parameter. The script may have set `.grad` to a full tensor."""
    if isinstance(gradient, ShardedTensor) and has_sharding(gradient, parameter.sharding):
        return gradient
    return laid_out_like(parameter, gradient, checked=False)
