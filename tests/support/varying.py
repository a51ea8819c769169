"""One model under one spec, called with shape after shape on simulated ranks. No fault is caught here."""

import warnings

from shardfx.compiler.capture import bind
from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.spec import parse
from shardfx.frontend import Compiler
from shardfx.shapes.domain import lengths_of
from shardfx.shapes.history import History
from tests.support.simulated import CPU, EAGER, assert_matches, execute


class Varying:
    def __init__(self, model, spec, loss=None, mode="train", backend=EAGER, tolerance=1e-4):
        self.model, self.spec, self.loss, self.mode = model, spec, loss, mode
        self.backend, self.tolerance = backend, tolerance
        self.compiler = Compiler(model, parse(spec), loss=loss, world_size=None, device=CPU)
        self.history, self.steps, self.pinned = None, [], {}

    def seen(self, example, rows=None):
        """As if that call had been compiled, which tests of fixed shapes cover."""
        lengths = lengths_of(bind(self.model, self.loss, self.mode, (), example), rows or {})
        self.history = self.history or History(lengths)
        self.history.add(lengths)
        return self

    def check(self, example, rows=None):
        """Assert that the call gives one process's numbers, compiling only if no program serves it."""
        call = bind(self.model, self.loss, self.mode, (), example)
        lengths = lengths_of(call, rows or {})
        if all(domain.bind(lengths) is None for domain, *_ in self.steps):
            self._compile(example, self.seen(example, rows).history.domain(lengths))
        domain, compiled, programs = next(step for step in self.steps if step[0].bind(lengths) is not None)
        with domain.guards.sealed():
            ours = execute(self.compiler, compiled, programs, self.model, call, rows, domain.bind(lengths))
        return assert_matches(ours, self.model, self.spec, example, self.loss, self.mode, self.tolerance)

    def _compile(self, example, domain):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardfxWarning)
            compiled = self.compiler.compile(self.mode, (), example, domain.rows, domain.shapes)
        ranks = range(self.compiler.mesh.world_size)
        programs = [self.compiler.program(compiled, rank, self.backend) for rank in ranks]
        domain.close()
        self.pinned |= domain.pinned()
        self.steps.append((domain, compiled, programs))
