"""A link of 5 Gbit/s, on which communication that is not hidden shows.

The ranks run in a network namespace of their own, whose loopback `tc` slows down. That needs no privileges.
"""

from __future__ import annotations

import subprocess
import sys

_SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 5gbit burst 512kb latency 500ms"
IN_NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_SHAPE} && exec "$@"', "sh"]


def run(*options: str) -> None:
    """Run the benchmarks with these options on that link."""
    print("\nOn a link of 5 Gbit/s:", flush=True)
    if subprocess.run([*IN_NAMESPACE, sys.executable, "-m", "benchmarks", *options]).returncode:
        sys.exit("The slow link's run failed. It needs Linux with user namespaces, and iproute2.")
