"""A tiny training script whose step reads values from random places, and changes to make between steps.

Two made from one seed are alike and share nothing, so that one can run in eager PyTorch.
"""

import collections
import contextvars
import functools
import random
import types

import numpy as np
import torch
from torch import nn

UNNAMED = "-".join("ab")


class Slotted:
    __slots__ = ("item",)


class Hidden:
    def __init__(self, value):
        self._value = value

    @property
    def item(self):
        return self._value


def _attribute(make):
    def wrap(value):
        holder = make()
        holder.item = value
        return holder

    return wrap, lambda holder: holder.item, lambda holder, value: setattr(holder, "item", value)


def _item(wrap, key):
    return wrap, lambda holder: holder[key], lambda holder, value: holder.__setitem__(key, value)


def _global():
    return ITEM  # noqa: F821


def _variable(value):
    variable = contextvars.ContextVar("variable")
    variable.set(value)
    return variable


def _call(holder):
    return holder()


# How to put a value into a holder, how the step reads it there, and how to change it in place if one can.
HOLDERS = {
    "namespace": _attribute(types.SimpleNamespace),
    "slots": _attribute(Slotted),
    "python module": _attribute(lambda: types.ModuleType("settings")),
    "class": _attribute(lambda: type("Settings", (), {})),
    "module": (
        lambda value: _attribute(nn.Module)[0]([value]),
        lambda holder: holder.item[0],
        lambda holder, value: setattr(holder, "item", [value]),
    ),
    "class of an instance": (
        lambda value: type("Settings", (), {"item": [value]})(),
        lambda holder: holder.item[0],
        lambda holder, value: setattr(type(holder), "item", [value]),
    ),
    "property": (Hidden, lambda holder: holder.item, Hidden.__init__),
    "getattr": (
        lambda value: types.SimpleNamespace(**{UNNAMED: value}),
        lambda holder: getattr(holder, UNNAMED),
        lambda holder, value: setattr(holder, UNNAMED, value),
    ),
    "dict": _item(lambda value: {"other": 0, UNNAMED: value}, UNNAMED),
    "list": _item(lambda value: [0, value], 1),
    "deque": _item(lambda value: collections.deque([value]), 0),
    "tuple": (lambda value: (value,), lambda holder: holder[0], None),
    "partial": (lambda value: functools.partial(lambda item: item, value), _call, None),
    "closure": (
        lambda value: lambda: value,
        _call,
        lambda holder, value: setattr(holder.__closure__[0], "cell_contents", value),
    ),
    "global": (
        lambda value: types.FunctionType(_global.__code__, {"__name__": "script", "ITEM": value}),
        _call,
        lambda holder, value: holder.__globals__.update(ITEM=value),
    ),
    "default": (
        lambda value: lambda item=value: item,
        _call,
        lambda holder, value: setattr(holder, "__defaults__", (value,)),
    ),
    "context variable": (_variable, lambda holder: holder.get(), lambda holder, value: holder.set(value)),
}


def _vector(rng, size=3):
    return torch.tensor([rng.uniform(0.5, 1.5) for _ in range(size)])


def _frozen(rng):
    layer = nn.Linear(3, 3, bias=False).requires_grad_(False)
    layer.weight.copy_(_vector(rng, 9).view(3, 3) / 3)
    return layer


def _edit_tensor(tensor, rng):
    rng.choice([tensor.copy_, tensor.data.copy_, functools.partial(setattr, tensor, "data")])(_vector(rng))


def _number(rng):
    return rng.choice([0, 1, 0.5, rng.random(), rng.random(), np.float32(rng.random())])


# How to make a value, how the step uses it, and how to edit it in place if one can.
LEAVES = {
    "weight": (_number, lambda x, it: x * it + (1 - it) * x.tanh(), None),
    "threshold": (_number, lambda x, it: x.sin() if it > 0.5 else x.cos() * it, None),
    "exponent": (lambda rng: rng.choice([1, 2, 1 + rng.random()]), lambda x, it: (x.abs() + 1) ** it, None),
    "cosine": (_number, lambda x, it: x * float(np.cos(it)), None),
    "count": (lambda rng: rng.randrange(6), lambda x, it: x.roll(it % 2, 1) * min(1, (it + 1) / 4), None),
    "flag": (lambda rng: rng.choice([True, False, None]), lambda x, it: -x if it else x, None),
    "function": (lambda rng: rng.choice([torch.sin, torch.tanh, lambda x: x / 2]), lambda x, it: it(x), None),
    "tensor": (_vector, lambda x, it: x * it, _edit_tensor),
    "tensor that Python reads": (_vector, lambda x, it: x * it.sum().item() / 3, _edit_tensor),
    "tensor as a list": (_vector, lambda x, it: x * it.tolist()[0], _edit_tensor),
    "array": (
        lambda rng: _vector(rng).numpy(),
        lambda x, it: x * torch.tensor(it),
        lambda array, rng: array.fill(rng.random()),
    ),
    "activation": (
        lambda rng: rng.choice([nn.Tanh, nn.SiLU, nn.LeakyReLU])(),
        lambda x, it: it(x),
        lambda module, rng: setattr(module, "negative_slope", rng.random()),
    ),
    "reference": (
        _frozen,
        lambda x, it: it(x),
        lambda module, rng: module.load_state_dict(_frozen(rng).state_dict(), assign=rng.random() < 0.5),
    ),
}


def _reader(gets, use):
    def read(x, holder):
        for get in gets:
            holder = get(holder)
        return use(x, holder)

    return read


class Slot:
    """A value below some holders. The step has `root` and `read`, and never sees this object."""

    def __init__(self, rng):
        self.names = ["list", *rng.choices(list(HOLDERS), k=rng.randrange(4)), rng.choice(list(LEAVES))]
        self.holders, (self.make, use, self.edit) = (
            [HOLDERS[it] for it in self.names[:-1]],
            LEAVES[self.names[-1]],
        )
        self.root, self.read = self._made(0, rng), _reader([get for _, get, _ in self.holders], use)

    def _made(self, level, rng):
        return (
            self.make(rng)
            if level == len(self.holders)
            else self.holders[level][0](self._made(level + 1, rng))
        )

    def change(self, rng):
        chain = [self.root]
        for _, get, _ in self.holders:
            chain.append(get(chain[-1]))
        if self.edit and rng.random() < 0.5:
            self.edit(chain[-1], rng)
            return f"edit {self.names}"
        levels = [at for at, (_, _, put) in enumerate(self.holders) if put]
        level = rng.choice([*levels, levels[-1], levels[-1]])
        self.holders[level][2](chain[level], self._made(level + 1, rng))
        return f"rebind {self.names} below {level}"


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.linear, self.activation, self.inner, self.readers = nn.Linear(3, 3), nn.Tanh(), inner, []

    def forward(self, x):
        x = self.activation(self.linear(x))
        for read, root in self.readers:
            x = read(x, root)
        return self.inner(x) if self.training else self.inner(x) / 2


class Offset(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("offset", values)

    def forward(self, x):
        return x + self.offset


class Script:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.model = Block(Block(Offset(_vector(rng))) if rng.random() < 0.5 else Offset(_vector(rng)))
        self.blocks = [it for it in self.model.modules() if isinstance(it, Block)]
        self.slots, self.handles, readers = [Slot(rng) for _ in range(rng.randint(1, 2))], [], []
        for slot in self.slots:
            block, where = rng.choice(self.blocks), rng.choice(["forward", "hook", "loss"])
            if where == "hook":
                block.register_forward_hook(functools.partial(_hook, slot.read, slot.root))
            else:
                (readers if where == "loss" else block.readers).append((slot.read, slot.root))

        def loss(model, x):
            y = model(x)
            for read, root in readers:
                y = read(y, root)
            return y.square().mean()

        self.loss = loss

    def change(self):
        """Make a random change, and say which."""
        rng = self.rng
        if rng.random() < 0.7:
            return rng.choice(self.slots).change(rng)
        block, factor = rng.choice(self.blocks), rng.random()
        hooks = [
            lambda: block.linear.register_forward_hook(lambda module, args, y: y * factor),
            lambda: block.register_forward_pre_hook(lambda module, args: args[0] + factor),
            lambda: block.activation.register_full_backward_pre_hook(
                lambda module, grads: (grads[0] * factor,)
            ),
        ]
        changes = {
            "freeze": lambda: block.linear.weight.requires_grad_(not block.linear.weight.requires_grad),
            "switch mode": lambda: block.train(not block.training),
            "add a hook": lambda: self.handles.append(rng.choice(hooks)()),
            "remove a hook": lambda: self.handles and self.handles.pop().remove(),
            "swap an activation": lambda: setattr(block, "activation", rng.choice([nn.SiLU, nn.Softplus])()),
            "swap a module with a buffer": lambda: setattr(self.blocks[-1], "inner", Offset(_vector(rng))),
            "rebind a buffer": lambda: setattr(self.blocks[-1].inner, "offset", _vector(rng)),
            "patch a forward": lambda: setattr(block.activation, "forward", lambda x: x * factor),
            "replace a layer": lambda: setattr(block, "linear", nn.Linear(3, 3)),
        }
        (name,) = rng.choices(list(changes), [3] * (len(changes) - 1) + [1])
        changes[name]()
        return name


def _hook(read, root, module, args, output):
    return read(output, root)
