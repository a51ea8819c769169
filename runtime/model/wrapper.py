"""A wrapper around a model, like DDP's, but without a prefix on its names."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, Self

from torch import nn

from shardfx.compiler.torch_private import share_members


class ModelWrapper(nn.Module):
    """Calls a model eagerly. Its parameters, buffers, submodules and other attributes are the model's own."""

    _model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        share_members(self, model)
        vars(self)["_model"] = model

    @property
    def module(self) -> nn.Module:
        """The model, as under DDP."""
        return self._model

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Do nothing. An eager backward always averages the gradients, which gives the same sum."""
        return contextlib.nullcontext()

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A setting that stayed on the wrapper would be read back, but never reach the model's code.
        is_own = "_model" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(self._model, name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def training(self) -> bool:
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        # `nn.Module.__init__` sets the flag too, before there is a model.
        if "_model" in vars(self):
            self._model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's state dict, in which parameters are sharded tensors."""
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        return self._model.load_state_dict(state_dict, strict, assign)
