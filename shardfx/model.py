"""`compile`, and the sharded model that it gives."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import nn

from shardfx.autograd import Autograd
from shardfx.backends import choose_backend
from shardfx.compiler.capture import bind
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.spec import Spec, load_spec
from shardfx.compiler.torch_private import share_members
from shardfx.frontend import Compiler, split_example
from shardfx.inputs import Inputs, whole_call
from shardfx.planning import Plan
from shardfx.runtime.cluster import uneven_batches as batch_exchange
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model import gather, gradients, init_weights, unsharded
from shardfx.runtime.model.members import check_shardable, describe_members
from shardfx.runtime.model.shards import Shards
from shardfx.searching import complete
from shardfx.searching.machines import hardware_at_hand
from shardfx.step_cache import StepCache

Batch = TypeVar("Batch")
Example = tuple[Any, ...] | Mapping[str, Any]


def compile(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    example: Example | None = None,
    backend: Literal["eager", "inductor"] = "eager",
    device: torch.device | str | int | None = None,
    local_inputs: bool = False,
    autograd: bool = False,
    strict: bool = False,
    cuda_graphs: bool = False,
    seed: int | None = None,
    timeout: float = 600.0,
    dump: str | os.PathLike[str] | None = None,
) -> ShardedModel:
    """Shard `model` as `spec` says, starting from rank 0's values. Every rank must call it.

    The model's parameters are replaced by DTensors, so make the optimizer afterwards. If this raises, the
    model is left as it was.

    Args:
        model: An unmodified module.
        spec: A `Spec`, the path of a `.shard` file, or a spec's text.
        loss: `loss(model, *args, **kwargs)` gives a scalar or `(scalar, aux)`. By default the loss is the
            model's output if that is a scalar, and else its `loss` field.
        example: A tuple or dict of inputs, to compile now instead of at the first call. A pipeline needs it.
        backend: "eager" runs each op as it is, and "inductor" fuses them.
        device: By default this rank's own GPU, or the CPU if the process sees none.
        local_inputs: Each rank passes only its own rows, as with `DistributedSampler`.
        autograd: What the sharded model returns has a backward, so the loss may be any Python, as under DDP.
        strict: Refuse an op that has no sharding rule, instead of running it on whole tensors.
        cuda_graphs: On CUDA, replay the step from a CUDA graph.
        seed: For random ops. By default it is rank 0's `torch.initial_seed()`.
        timeout: The seconds that a rank waits for its peers before it raises `RunError`.
        dump: A folder that gets the graph after each pass.
    """
    again = functools.partial(compile, **locals())
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise CompileError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")
    world = World(device, float(timeout))
    with world.roll_call("compile") as roll:
        _check_arguments(model, loss, seed)
        chosen = choose_backend(backend, cuda_graphs, world)
        if autograd and cuda_graphs:
            raise CompileError("A CUDA graph cannot stop for a loss outside the trace. Leave out one option.")
        check_shardable(model)
        arguments, spec = None if example is None else split_example(example), load_spec(spec)
        options = {"backend": backend, "local_inputs": local_inputs, "cuda_graphs": cuda_graphs}
        options |= {"strict": strict, "has an example": example is not None, "has a loss": loss is not None}
        options["autograd"] = autograd
        roll.facts += _setup_facts(model, spec, options)
        if spec.mesh.auto and local_inputs:
            raise spec.mesh.span.error(
                "with local_inputs, the whole batch would depend on the mesh that the search chooses",
                "Write a spec for your whole batch with `shardfx search`, and pass that.",
            )
        # Rank 0's figures serve all, so that all find the same spec.
        fusion = float(chosen.fused)
        figures = astuple(replace(hardware_at_hand(world.device), fusion=fusion)) if spec.mesh.auto else ()
        roll.note = [torch.initial_seed() if seed is None else seed, figures]
    seed, figures = roll.notes[0]
    with world.roll_call("compile") as roll:
        mode: Mode = "train" if loss or not autograd else "autograd"
        spec = complete(model, spec, arguments, loss, world.size, world.device, Hardware(*figures), mode)
        roll.facts.append(
            Facts("found different specs", "Run the same model code on all.", {"spec": str(spec)})
        )
        compiler = Compiler(
            model,
            spec,
            loss=loss,
            world_size=world.size,
            device=world.device,
            strict=strict,
            replayed=chosen.replayed,
            dump=dump,
            autograd=autograd,
        )
    inputs = Inputs(spec, compiler.mesh, compiler.data_axes, local_inputs, world.rank)
    whole_arguments = arguments
    if arguments is not None:
        with world.roll_call("compile") as roll:
            call = bind(model, loss, compiler.example_mode, *arguments)
            (inputs.bring_shapes if local_inputs else inputs.bring_whole_shapes)(roll, call)
        whole_arguments = whole_call(*inputs.padded(call, roll if local_inputs else None)).arguments()
    with world.roll_call("compiling") as roll:
        storage = compiler.storage(whole_arguments)
        places = {name: f"{stored.dims} on stage {stored.owner}" for name, stored in storage.items()}
        roll.facts.append(
            Facts("would store parameters differently", "Run the same model code on all.", places)
        )
    shards = Shards(model, storage, compiler.mesh, world)
    steps = StepCache(compiler, shards, inputs, loss, seed, chosen)
    with shards.installing():
        if arguments is not None:
            steps.prepare("compile", compiler.example_mode, *arguments, with_data=False)
        return ShardedModel(steps, functools.partial(again, spec=spec, seed=seed), autograd)


class ShardedModel(nn.Module):
    """A model whose calls run across all ranks. Every rank must make the same calls, in the same order.

    Its parameters, buffers, submodules and other attributes are the model's own, under the same names.
    """

    def __init__(self, steps: StepCache, compile_again: Callable[[], ShardedModel], autograd: bool) -> None:
        super().__init__()
        self._compile_again, self._autograd = compile_again, Autograd(steps) if autograd else None
        self._steps, self._shards, self._world = steps, steps.shards, steps.shards.world
        self._clipper = gradients.Clipper(steps.shards)
        share_members(self, steps.shards.model)

    def forward_backward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add the gradients of the whole batch's loss to `.grad`, and give that loss, or `(loss, aux)`."""
        outcome = self._steps.run("forward_backward", "train", args, kwargs)
        gradients.accumulate(self._shards, outcome.gradients)
        return outcome.result

    def value_and_grad(
        self, params: Mapping[str, torch.Tensor], /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, torch.Tensor | None]]:
        """The loss and gradients at `params`, a dict like `dict(named_parameters())`. It changes nothing.

        The gradient is None for a parameter that is frozen, unused, or stored on another stage.
        """
        with self._world.roll_call("value_and_grad"):
            shards = self._shards.locals_of(params)
        outcome = self._steps.run("value_and_grad", "train", args, kwargs, shards)
        found = gradients.stage_gradients(self._shards, outcome.gradients)
        return outcome.result, {name: found.get(name) for name in params}

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The loss, or `(loss, aux)`, with no backward pass. Call `eval()` first to turn off dropout."""
        return self._steps.run("evaluate", "evaluate", args, kwargs).result

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output. Without `autograd`, it is whole on every rank and has no backward."""
        if self._autograd:
            return self._autograd(args, kwargs)
        return self._steps.run("the forward call", "forward", args, kwargs).result

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Scale the gradients to a norm over all ranks of at most `max_norm`. Gives the norm before."""
        return self._clipper.clip(max_norm, norm_type)

    def full_state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """The state dict as whole CPU tensors. With `rank`, the other ranks get an empty dict."""
        return gather.full_state_dict(self._shards, rank)

    def full_grads(self, rank: int | None = None) -> dict[str, torch.Tensor | None]:
        """Each parameter's whole gradient on the CPU, or None. With `rank`, the others get an empty dict."""
        return gather.full_grads(self._shards, rank)

    def unsharded(
        self, rank: int | None = None, write_back: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """A context that gives the model with whole, plain parameters. Every rank must enter it.

        Args:
            rank: Only this rank gets the model, and the others None.
            write_back: Keep the block's edits. If they change the structure, make the optimizer anew.
        """
        return unsharded.unsharded(self._shards, rank, write_back, self._shard_anew)

    def _shard_anew(self) -> None:
        made, inherited = self._compile_again(), vars(nn.Module())
        made._steps.counter = self._steps.counter
        vars(self).update({key: value for key, value in vars(made).items() if key not in inherited})

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy of the model, with shards of its own. It runs eagerly."""
        return copy.deepcopy(self._shards.model, memo)

    def init_weights(self, fn: Callable[[nn.Module], object], seed: int = 0) -> None:
        """Give the values of `torch.manual_seed(seed); model.apply(fn)`, with few whole tensors at once."""
        init_weights.init_weights(self._shards, fn, seed)

    def join(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """With `local_inputs`: this rank's batches, and then empty ones until every rank has run out."""
        if not self._steps.inputs.local:
            raise RunError("join is for ranks that load their own batches. Compile with local_inputs=True.")
        return batch_exchange.join(self._world, batches, self._whole_tensors)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """For loops that were written for DDP. Gradients are reduced in every backward, to the same sum."""
        return contextlib.nullcontext()

    @property
    def module(self) -> nn.Module:
        """The model, as under DDP. Without `autograd`, its own child of this name comes first."""
        model = self._shards.model
        return model if self._autograd else dict(model.named_children()).get("module", model)

    def __getattr__(self, name: str) -> Any:
        if "_shards" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._shards.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting that stayed on the wrapper would be read back, but never reach the model's code.
        is_own = "_shards" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(self._shards.model, name):
            setattr(self._shards.model, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def data_shard(self) -> tuple[int, int]:
        """This rank's index among the splits of dim 0 of the inputs, and their count, for a sampler."""
        return self._steps.inputs.indices[self._world.rank], self._steps.inputs.count

    @property
    def plan(self) -> Plan:
        """The plan of the latest compile of `forward_backward` or, while there is none, of any call."""
        latest = self._steps.latest
        if not latest:
            raise RunError(
                "Nothing is compiled yet. Make a call first, or pass `example` to shardfx.compile."
            )
        return (latest.get("train") or list(latest.values())[-1]).plan

    @property
    def training(self) -> bool:
        return self._shards.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        # `nn.Module.__init__` sets the flag too, before there is a model.
        if "_shards" in vars(self):
            self._shards.model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._shards.model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's state dict, which holds this rank's shards."""
        return self._shards.model.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Copy in shards, as `state_dict` gives them, or whole tensors, of which each rank takes its part."""
        if assign:
            raise RunError(
                "assign=True would replace the sharded parameters. Leave it out, to copy the values."
            )
        return self._shards.model.load_state_dict(self._shards.cut_state(state_dict), strict)

    def _whole_tensors(self, batch: Any) -> list[torch.Tensor]:
        """The tensors of a batch that are not split by rows, if it is passed as `**batch` or `*batch`."""
        args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, {})
        if not isinstance(args, tuple | list):
            return []
        call = bind(self._shards.model, self._steps.loss, "train", args, kwargs)
        own = self._steps.inputs.own(call)
        return [tensor for name, tensor in call.tensors.items() if name not in own]


def _check_arguments(model: object, loss: object, seed: object) -> None:
    if not isinstance(model, nn.Module):
        raise CompileError(f"shardfx.compile takes a torch.nn.Module first, not a {type(model).__name__}.")
    if loss is not None and not callable(loss):
        raise CompileError(f"loss must be a function loss(model, *inputs), not a {type(loss).__name__}.")
    if seed is not None and not isinstance(seed, int):
        raise CompileError(f"seed must be an int, not {seed!r}.")


def _setup_facts(model: nn.Module, spec: Spec, options: Mapping[str, object]) -> list[Facts]:
    statements = {f"statement {number}": f"`{line}`" for number, line in enumerate(str(spec).splitlines(), 1)}
    return [
        Facts("have different specs", "Give every rank the same spec.", statements),
        Facts("have different models", "Build the same model on every rank.", describe_members(model)),
        Facts(
            "passed different options to shardfx.compile",
            "Pass the same on every rank.",
            {name: repr(value) for name, value in options.items()},
        ),
    ]
