"""Running a graph's nodes as child processes, where there is no `ros2 launch`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.ros.programs import GRACE_S, Program, check_shared_memory, claim_topics

_PR_SET_PDEATHSIG = 1


def run_graph(nodes: Sequence[Program], interrupted: Callable[[], bool]) -> None:
    """Run until an essential node ends or `interrupted`, then stop all. Its failure is raised."""
    check_shared_memory(nodes)
    claims = claim_topics(nodes)
    print(f"topics are under {nodes[0].namespace}", file=sys.stderr)
    processes: dict[str, subprocess.Popen] = {}
    essential = [node.label for node in nodes if node.essential]
    try:
        for node in nodes:
            processes[node.label] = start_node(node)
        while not interrupted() and all(processes[name].poll() is None for name in essential):
            time.sleep(0.05)
        if interrupted():
            with suppress(OSError):  # the terminal may be what went away
                print("\nstopping the nodes", file=sys.stderr)
    finally:
        _stop(list(processes.values()))
        claims.close()
    for name in essential:
        process = processes[name]
        if process.returncode == EXPLAINED_STATUS:
            raise SystemExit(1)
        # A node that is still starting has no handler yet, and dies of our own signal.
        if process.returncode not in (0, -signal.SIGTERM):
            raise CitynavError(f"the {name} node failed with status {process.returncode}")


def start_node(node: Program) -> subprocess.Popen:
    """In a session of its own, so that only we signal it, and set to stop if we are killed."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        node.command,
        env={**os.environ, **node.environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )


def _stop(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.terminate()
    deadline_s = time.monotonic() + GRACE_S
    for process in processes:
        try:
            process.wait(max(deadline_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
