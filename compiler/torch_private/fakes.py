"""Fake tensors and their symbolic sizes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException as UnsupportedOperatorException


def pointerless_fake_mode(environment: ShapeEnvironment | None) -> FakeTensorMode:
    """A fake mode whose tensors raise when C++ code asks for their memory, instead of giving it address 0."""
    mode = FakeTensorMode(shape_env=environment.torch if environment else None)
    mode._allow_unsafe_data_ptr_access = False
    # On SymInts, filling torch's cache costs more than the ops do, and `FakeResults` answers the repeats.
    mode.cache_enabled &= environment is None
    return mode


def fake_maker(mode: FakeTensorMode, device: torch.device) -> Callable[[torch.Tensor], FakeTensor]:
    """Return a function that wraps a meta tensor for a `pointerless_fake_mode`, and skips torch's checks."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        attributes = vars(FakeTensor(mode, torch.empty(0, device="meta"), device))

    def wrap(meta: torch.Tensor) -> FakeTensor:
        fake = torch.Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
        )
        torch._C._set_throw_on_mutable_data_ptr(fake)
        fake.__dict__ = attributes.copy()
        return fake

    return wrap


class ShapeEnvironment:
    """torch's record of what a trace on SymInts has assumed of them. Symbols and assumptions are sympy's."""

    def __init__(self, on_pin: Callable[[Any], None]) -> None:
        """`on_pin` is told of each symbol as it turns out to need one value."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        class Watched(ShapeEnv):
            def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
                if tgt.is_number:
                    on_pin(a)
                super()._set_replacement(a, tgt, msg)

        # Values that depend on data must raise, as they do without symbols.
        self.torch = Watched(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._hints: tuple[int, ...] = ()

    def symbol(self, hint: int) -> Any:
        """A new SymInt, which torch takes to be at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"size{len(self.torch.var_to_range)}")
        self._hints += (hint,)
        return self.torch.create_symintnode(
            self.torch.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source
        )

    def symint(self, expression: Any, hint: int) -> Any:
        return self.torch.create_symintnode(expression, hint=hint)

    def unguarded(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which comparing SymInts records no assumption."""
        return self.torch.suppress_guards()

    def state(self) -> Hashable:
        """Equal for environments that answer every question about a SymInt alike."""
        known = self.torch
        return (
            self._hints,
            tuple(known.var_to_range.items()),
            tuple(known.replacements.items()),
            frozenset(known.divisible),
            tuple([guard.expr for guard in known.guards]),
            tuple([check.expr for checks in known.deferred_runtime_asserts.values() for check in checks]),
        )

    def assumptions(self) -> Iterator[Any]:
        import sympy  # type: ignore[import-untyped]

        for symbol, bounds in self.torch.var_to_range.items():
            yield sympy.Ge(symbol, bounds.lower, evaluate=False)
            if bounds.upper.is_Integer:
                yield sympy.Le(symbol, bounds.upper, evaluate=False)
        yield from (guard.expr for guard in self.torch.guards)
        yield from (check.expr for checks in self.torch.deferred_runtime_asserts.values() for check in checks)

    def divisors(self) -> dict[Any, int]:
        """For some symbols, a number that divides them."""
        divisors: dict[Any, int] = {}
        for symbol, divisor in (remainder.args for remainder in self.torch.divisible):
            if symbol.is_Symbol and divisor.is_Integer:
                divisors[symbol] = math.lcm(divisors.get(symbol, 1), int(divisor))
        return divisors


def mark_as_parameter(fake: torch.Tensor) -> None:
    """Make a tensor subclass an instance of `nn.Parameter`."""
    fake._is_param = True
