"""ATen's random ops, rewritten to draw from shardfx's generator, in a trace or in eager PyTorch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ops.random import RANDOM_BITS, SITE_KEY
from shardfx.compiler.torch_private import (
    OpOverload,
    TorchDispatchMode,
    real_tensors,
    schema,
)

_SITE_SEED = (
    0x5AFE5EED  # the generator uses the low half of a seed, and this in the high half marks it as ours
)


@dataclass(frozen=True)
class Sampler:
    """Draws values of one shape, dtype and device."""

    key: Tensor
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    def bits(self) -> Tensor:
        # Sites come from torch's generator because gradient checkpointing rewinds it before it recomputes.
        with real_tensors():
            site = int(torch.randint(2**62, (), device="cpu"))
        dims = range(len(self.shape))
        indices = [
            torch.arange(size, device=self.device).view([size if at == dim else 1 for at in dims])
            for dim, size in enumerate(self.shape)
        ]
        bits: Tensor = RANDOM_BITS(SITE_KEY(self.key, site), indices, list(self.shape))
        return bits.to(self.device)

    def unit(self, precision: int | None = None) -> Tensor:
        """Uniform over the multiples of `2**-precision` in [0, 1), by default all that can be held."""
        precision, dtype = precision or self._precision, torch.promote_types(self.dtype, torch.float32)
        if precision > 32:
            return (self.wide() >> 63 - precision).to(dtype) * 2.0**-precision
        return ((self.bits() >> 32 - precision) & (1 << precision) - 1).to(dtype) * 2.0**-precision

    @property
    def _precision(self) -> int:
        return 53 if self.dtype == torch.float64 else 24

    def open_unit(self) -> Tensor:
        """Uniform in (0, 1), for logarithms."""
        return self.unit(self._precision - 1) + 2.0**-self._precision

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        # No more bits than the dtype holds, or rounding would reach 1.
        unit = self.unit(min(self._precision, 1 - round(math.log2(torch.finfo(self.dtype).eps))))
        return unit if (low, high) == (0, 1) else unit * (high - low) + low

    def normal(self, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> Tensor:
        radius, angle = (self.open_unit().log() * -2).sqrt(), self.unit() * math.tau
        return radius * angle.cos() * std + mean

    def bernoulli(self, p: float | Tensor) -> Tensor:
        if isinstance(p, Tensor):
            return self.unit() < p
        threshold = round(p * 2**32) - 2**31
        return self.bits() < threshold if threshold < 2**31 else self.bits() <= 2**31 - 1

    def wide(self) -> Tensor:
        """Uniform over the non-negative int64 values."""
        return ((self.bits().long() << 32) ^ (self.bits().long() & 0xFFFFFFFF)) & 2**63 - 1

    def integers(self, low: int, high: int | Tensor | None) -> Tensor:
        if high is None:
            raise CompileError("random_ has no upper bound. Give it one, or use torch.randint.")
        return self.wide() % (high - low) + low

    def choices(self, weights: Tensor, count: int, replacement: bool) -> Tensor:
        """Each category waits an exponential time at the rate of its weight, and the first ones win."""
        if not replacement:
            return (weights / -self.open_unit().log()).topk(count).indices
        races = Sampler(self.key, (*weights.shape[:-1], count, weights.shape[-1]), self.dtype, self.device)
        return (weights.unsqueeze(-2) / -races.open_unit().log()).argmax(-1)


Arguments = dict[str, Any]

# By the op's name without `_` or `_like` at its end. Each gives values that are then cast to the op's dtype.
DISTRIBUTIONS: dict[str, Callable[[Sampler, Arguments], Tensor]] = {
    "rand": lambda draw, a: draw.uniform(),
    "uniform": lambda draw, a: draw.uniform(a["from"], a["to"]),
    "randn": lambda draw, a: draw.normal(),
    "normal": lambda draw, a: draw.normal(a["mean"], a["std"]),
    "log_normal": lambda draw, a: draw.normal(a["mean"], a["std"]).exp(),
    "bernoulli": lambda draw, a: draw.bernoulli(a["p"] if "p" in a else a["self"]),
    "randint": lambda draw, a: draw.integers(a.get("low", 0), a["high"]),
    "random": lambda draw, a: draw.integers(a.get("from", 0), a.get("to")),
    "randperm": lambda draw, a: draw.wide().argsort(stable=True),
    "exponential": lambda draw, a: draw.open_unit().log() / -a["lambd"],
    "geometric": lambda draw, a: (draw.open_unit().log() / math.log1p(-a["p"])).ceil(),
    "cauchy": lambda draw, a: ((draw.open_unit() - 0.5) * math.pi).tan() * a["sigma"] + a["median"],
}


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    formals = schema(op).arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False))
    # A schema's default dtype is a bare number.
    return {formal.name: formal.default_value for formal in formals} | {"dtype": None} | given | kwargs


def _source(key: Tensor, family: str, a: Arguments) -> Sampler:
    """The shape, dtype and device of what an op draws."""
    models = [a[name] for name in ("self", "mean", "std") if isinstance(a.get(name), Tensor)]
    if models:
        shape = torch.broadcast_shapes(*(model.shape for model in models))
        return Sampler(key, shape, a.get("dtype") or models[0].dtype, a.get("device") or models[0].device)
    dtype = torch.int64 if family in ("randint", "randperm") else torch.get_default_dtype()
    shape = a["size"] if "size" in a else (a["n"],)
    return Sampler(key, shape, a.get("dtype") or dtype, a.get("device") or torch.device("cpu"))


def _draw(key: Tensor, op: OpOverload, a: Arguments) -> Any:
    name = op.__name__.split(".")[0]
    if a.get("generator") is not None:
        raise CompileError(f"{name} is given its own generator. Leave it out, and seed torch's instead.")
    if torch.default_generator.initial_seed() >> 32 != _SITE_SEED:
        raise CompileError("the model seeds torch's generator. Seed it before the call instead.")
    if name == "native_dropout":
        x, keep = a["input"], 1 - a["p"]
        mask = Sampler(key, x.shape, x.dtype, x.device).bernoulli(keep)
        # That op is `x * mask * scale`, in one kernel.
        return torch.ops.aten.native_dropout_backward.default(x, mask, 1 / keep if keep else 0.0), mask
    if name == "multinomial":
        return _source(key, name, a).choices(a["self"], a["num_samples"], a["replacement"])
    family = name.removesuffix("_").removesuffix("_like")
    if family not in DISTRIBUTIONS:
        raise CompileError(
            f"the random op {name} cannot be made to give the same values under every spec. "
            "Build it from torch.rand or torch.randn, or draw it outside the model and pass it as an input."
        )
    source = _source(key, family, a)
    values = DISTRIBUTIONS[family](source, a).to(source.dtype)
    target = a["self"] if name.endswith("_") else a.get("out")
    return values if target is None else target.copy_(values)


def draws_nothing(a: Arguments) -> bool:
    """Whether an op that can be random, like attention or an RNN, is called so that it is not."""
    switched_off = a.get("train") is False or a.get("training") is False
    return switched_off or a.get("dropout_p") == 0 or a.get("dropout") == 0


def drawing(key: Tensor, op: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """If this call of one of torch's ops is random, a function that draws its result from `key`."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or op.namespace not in (
        "aten",
        "prims",
    ):
        return None
    arguments = named_arguments(op, args, kwargs)
    return None if draws_nothing(arguments) else functools.partial(_draw, key, op, arguments)


class _Draws(TorchDispatchMode):
    def __init__(self, key: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.key = key

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draw = drawing(self.key, func, args, kwargs or {})
        return draw() if draw else func(*args, **kwargs or {})


@contextlib.contextmanager
def numbered_sites() -> Iterator[None]:
    """Begin a call's sequence of sites, leaving torch's generator alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_SITE_SEED << 32 | _SITE_SEED)
        yield


@contextlib.contextmanager
def drawing_from(key: Tensor) -> Iterator[None]:
    """Make eager random ops draw what a compiled call with this `key` draws."""
    with numbered_sites(), _Draws(key):
        yield


def branch_off(stream: int) -> Callable[[], None]:
    """Take sites from another stream, numbered below 2**32, until the function that this gives is called."""
    with real_tensors():
        state = torch.get_rng_state()
    torch.default_generator.manual_seed(_SITE_SEED << 32 | stream)

    def go_back() -> None:
        with real_tensors():
            torch.set_rng_state(state)

    return go_back
