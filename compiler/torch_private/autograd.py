"""Autograd's nodes, hooks and engine."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, Literal

import torch

from shardfx.compiler.torch_private.modes import without_dispatch, without_functions


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether the tensor has gradient hooks, not counting the one from `set_own_hook`."""
    return bool(count_gradient_hooks(tensor) or tensor._post_accumulate_grad_hooks)


def count_gradient_hooks(tensor: torch.Tensor) -> int:
    """Return the number of hooks that users have added with `register_hook`."""
    hooks = tensor._backward_hooks
    return len(hooks) - (_OWN_HOOK in hooks) if hooks else 0


_OWN_HOOK = -1  # the keys of handles count from 0


def set_own_hook(leaf: Any, hook: Callable[[torch.Tensor | None], torch.Tensor | None]) -> None:
    """Set shardfx's one gradient hook, which runs first and survives a `Module.to` that swaps the tensor."""
    # The handles of the user's hooks refer to this very dict.
    hooks = collections.OrderedDict() if leaf._backward_hooks is None else leaf._backward_hooks
    ordered = {_OWN_HOOK: hook, **hooks}
    hooks.clear()
    hooks.update(ordered)
    leaf._backward_hooks = hooks


def share_hooks(old: Any, new: Any) -> None:
    """Give the leaf `new` the hooks of the leaf `old`, so that their handles still remove them."""
    if old._backward_hooks:
        old._backward_hooks.pop(_OWN_HOOK, None)
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


def wrap_hooks(leaf: Any, wrapper: type, name: str) -> None:
    """Replace each function from `leaf.register_hook` by `wrapper(function, name)`, unless that is done."""
    for key, hook in list((leaf._backward_hooks or {}).items()):
        if key != _OWN_HOOK and not isinstance(hook, wrapper):
            leaf._backward_hooks[key] = wrapper(hook, name)


def gradient_accumulator(leaf: torch.Tensor) -> Any:
    """Return the autograd node of a leaf. Unlike `get_gradient_edge`, this runs no op in Python."""
    with without_dispatch(), without_functions(), torch.enable_grad():
        return torch.ops.aten.alias.default(leaf).grad_fn.next_functions[0][0]


def next_autograd_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node that the engine is running, if it is."""
    node = torch._C._current_autograd_node()
    return None if node is None else autograd_number(node)


def running_backward_id() -> int | None:
    """Return the id of the running `backward` call, which all of its nodes and callbacks share."""
    task_id: int = torch._C._current_graph_task_id()
    return None if task_id < 0 else task_id


def saved_tensors_hooks_in_force() -> Any:
    """Return the innermost pair of pack and unpack hooks, or None."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call `callback` at its end. If it fails, it drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def release_saved_tensors(context: Any) -> None:
    """In a Function's backward: free what it has saved now, unless the graph is retained."""
    context.maybe_clear_saved_tensors()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def ends_recomputation(error: BaseException) -> bool:
    """Whether activation checkpointing has raised `error` because it has all the tensors that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def function_of_context(context: Any) -> Any:
    """The `autograd.Function` that a `ctx` belongs to."""
    return context._forward_cls


def fate_of_gradient(accumulator: Any) -> Literal["accumulated", "returned", "dropped"]:
    """What the running backward does with the gradient of a leaf, given the leaf's autograd node."""
    try:
        return "accumulated" if torch._C._will_engine_execute_node(accumulator) else "dropped"
    except RuntimeError:  # how torch says that `autograd.grad` asks for this leaf
        return "returned"
