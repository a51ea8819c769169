"""What the host asked of the null devices."""

import contextlib
import tempfile
from typing import NamedTuple

from tests.cuda.null.library import LIBRARY


class Call(NamedTuple):
    """One line of the log.

    | kind         | name                                                     | on                      |
    |--------------|----------------------------------------------------------|-------------------------|
    | kernel       | its C++ or Triton name, "cublas gemm", "cudnn graph"     |                         |
    | copy         | from where to where: device, pinned or pageable          |                         |
    | sync         | what the host waits for: device, stream, event, free, pin| the event               |
    | event        | record, wait                                             | the event               |
    | nccl         | all_gather, all_reduce, reduce_scatter, send, recv, ...  | the communicator's link |
    | nccl launch  | none; it follows the calls that were grouped             | the communicator        |
    | communicator | init, split, finalize, abort together, abort alone       | the communicator        |
    | graph        | begin capture, end capture, instantiate, launch, destroy | the graph               |
    """

    kind: str
    name: str
    stream: int
    on: str
    nbytes: int


class Calls(list):
    def of(self, kind, word=""):
        """The calls of one kind that have `word` in their name."""
        return Calls(call for call in self if call.kind == kind and word in call.name)

    def read(self, lines):
        for line in lines:
            kind, name, stream, on, nbytes = line.split("\t")
            self.append(Call(kind, name, int(stream), on, int(nbytes)))
        return self


def log_to(file):
    """Write the calls to an open file from now on, or to none."""
    LIBRARY.null_log_to(-1 if file is None else file.fileno())


@contextlib.contextmanager
def logged():
    """Gives the `Calls` of the block, which are filled in when it ends."""
    calls = Calls()
    with tempfile.TemporaryFile("w+") as file:
        log_to(file)
        try:
            yield calls
        finally:
            log_to(None)
            file.seek(0)
            calls.read(file)
