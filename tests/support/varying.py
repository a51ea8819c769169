"""One model under one spec, called with shape after shape on simulated ranks. No fault is caught here."""

import warnings
from dataclasses import replace

from shardfx.compiler.capture import bind
from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.ir.sizes import varies
from shardfx.shapes.guards import Dim, lengths_of
from shardfx.shapes.history import History
from tests.support.simulated import EAGER, assert_matches, compiler_for, execute


class Varying:
    def __init__(self, model, spec, loss=None, mode="train", backend=EAGER, tolerance=1e-4):
        self.model, self.spec, self.loss, self.mode = model, spec, loss, mode
        self.backend, self.tolerance = backend, tolerance
        self.compiler = compiler_for(model, spec, loss=loss, backend=backend, per_rank=False)
        self.history, self.steps, self.pinned = None, [], {}

    def seen(self, example, rows=None):
        """As if that call had been compiled, which tests of fixed shapes cover."""
        lengths = lengths_of(bind(self.model, self.loss, self.mode, (), example), _by_dim(rows))
        self.history = self.history or History(lengths)
        self.history.add(lengths)
        return self

    def check(self, example, rows=None):
        """Assert that the call gives one process's numbers, compiling only if no program serves it."""
        call = bind(self.model, self.loss, self.mode, (), example)
        lengths = lengths_of(call, _by_dim(rows))
        if all(shape_guards.bind(lengths) is None for shape_guards, *_ in self.steps):
            self._compile(example, self.seen(example, rows).history.shape_guards(lengths))
        shape_guards, partition, programs = next(
            step for step in self.steps if step[0].bind(lengths) is not None
        )
        with shape_guards.guards.sealed():
            ours = execute(partition, programs, self.model, call, rows, shape_guards.bind(lengths))
        return assert_matches(ours, self.model, self.spec, example, self.loss, self.mode, self.tolerance)

    def _compile(self, example, shape_guards):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardfxWarning)
            call = self.compiler.padding.apply(self.compiler.bind(self.mode, (), example))
            varying = {name: sizes for name, sizes in shape_guards.shapes.items() if varies(sizes)}
            partition = self.compiler.partition(replace(call, varying=varying), shape_guards.rows)
        programs = [self.compiler.program(partition, rank) for rank in range(self.compiler.mesh.world_size)]
        shape_guards.close()
        self.pinned |= shape_guards.pinned()
        self.steps.append((shape_guards, partition, programs))


def _by_dim(rows):
    return {Dim(name, 0): counts for name, counts in (rows or {}).items()}
