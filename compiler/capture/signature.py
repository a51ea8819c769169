"""What a trace depends on apart from Python state, as a key. It is made at every step, so it is cheap."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from shardfx.compiler.capture.call import Call
from shardfx.compiler.ops.attention.backends import current_backends
from shardfx.compiler.pytrees import Branch, Tree
from shardfx.compiler.state.summaries import describe_change


def _outline(tree: Tree) -> str:
    if not isinstance(tree, Branch):
        return tree
    return f"{tree.kind.__name__}({', '.join(_outline(item) for _, item in tree.items or tree.attributes)})"


@dataclass(frozen=True)
class Signature:
    """Calls with equal signatures, Python states and non-tensor arguments have the same trace."""

    settings: tuple[tuple[str, str], ...]
    structure: tuple[Tree, ...]

    def describe(self) -> dict[str, str]:
        """Return the signature as text that can be compared across processes."""
        return dict(self.settings) | {"the arguments": ", ".join(sorted(map(_outline, self.structure)))}

    def changes(self, other: Signature) -> list[str]:
        """What changed from `other` to this one."""
        old, new = other.describe(), self.describe()
        return [
            describe_change(name, old.get(name), new.get(name))
            for name in old | new
            if old.get(name) != new.get(name)
        ]


def signature(call: Call) -> Signature:
    settings = [("the mode", str(call.mode)), ("the default dtype", str(torch.get_default_dtype()))]
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            settings.append((f"autocast on {device}", str(torch.get_autocast_dtype(device))))
    if (backends := current_backends(torch.backends.cudnn.enabled)) is not None:
        settings.append(("sdpa_kernel", backends))
    if not torch.backends.cudnn.enabled:  # it overrules an sdpa_kernel inside the model, too
        settings.append(("torch.backends.cudnn.enabled", "False"))
    for name, tensor in sorted(call.tensors.items()):
        text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        settings.append((f"input {name}", text + " requiring grad" * tensor.requires_grad))
    keywords = (tree for _, tree in sorted(call.keywords))
    return Signature(tuple(settings), (*call.positional, *keywords))
