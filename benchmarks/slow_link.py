"""Step times on a link of 5 Gbit/s, where communication that is not hidden shows.

The ranks run in a network namespace of their own, whose loopback `tc` slows down. That needs no privileges.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence

from benchmarks import steps
from benchmarks.contestants import SIZES

_SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 5gbit burst 512kb latency 500ms"
IN_NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_SHAPE} && exec "$@"', "sh"]


def measure(strategies: Sequence[str], rounds: int) -> None:
    command = [*IN_NAMESPACE, sys.executable, "-m", "benchmarks.slow_link", str(rounds), *strategies]
    if subprocess.run(command).returncode:
        sys.exit("The slow link's run failed. It needs Linux with user namespaces, and iproute2.")


if __name__ == "__main__":
    steps.heading("small Llama, eager, 5 Gbit/s", over="the floor")
    for strategy in sys.argv[2:]:
        steps.race(strategy, SIZES["small"], False, int(sys.argv[1]), over_floor=True)
