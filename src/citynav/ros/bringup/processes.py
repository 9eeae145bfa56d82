"""Running a graph's nodes as child processes of the command or of a launch file's supervisor."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from citynav.errors import EXPLAINED_STATUS
from citynav.machine import tied
from citynav.ros.bringup.programs import GRACE_S, Program
from citynav.ros.bringup.supervisor import Supervisor


def run_graph(
    nodes: Sequence[Program],
    interrupted: Callable[[], bool],
    prefix_of: Callable[[Program], Sequence[str]] = lambda _: (),
) -> None:
    """Run until `interrupted`, or an essential node ends for good. Its failure is raised.

    `prefix_of` gives the words that go before a node's command, such as a debugger's.
    """
    processes: dict[str, subprocess.Popen] = {}
    with Supervisor(nodes) as supervisor:

        def start(node: Program) -> None:
            processes[node.label] = start_node(node, supervisor.environment, prefix_of(node))

        print(f"topics are under {nodes[0].namespace}", file=sys.stderr)
        try:
            for node in nodes:
                start(node)
            _watch(list(nodes), processes, supervisor, start, interrupted)
        finally:
            _stop(list(processes.values()))
    for node in nodes:
        status = processes[node.label].returncode
        if node.essential and status == EXPLAINED_STATUS:
            raise SystemExit(1)
        if node.essential:
            supervisor.check_end(node, status)


def start_node(
    node: Program, environment: Mapping[str, str] = {}, prefix: Sequence[str] = ()
) -> subprocess.Popen:
    """In a session of its own, so that only we signal it."""
    return subprocess.Popen(
        tied([*prefix, *tied(node.command)] if prefix else node.command),  # a prefix may fork
        env={**os.environ, **node.environment, **environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def _watch(
    nodes: list[Program],
    processes: dict[str, subprocess.Popen],
    supervisor: Supervisor,
    start: Callable[[Program], None],
    interrupted: Callable[[], bool],
) -> None:
    while not interrupted():
        for node in [each for each in nodes if processes[each.label].poll() is not None]:
            if supervisor.restarts(node, processes[node.label].returncode):
                start(node)
            elif node.essential:
                return
            else:
                nodes.remove(node)
        time.sleep(0.05)
    with suppress(OSError):  # the terminal may be what went away
        print("\nstopping the nodes", file=sys.stderr)


def _stop(processes: list[subprocess.Popen]) -> None:
    running = [psutil.Process(each.pid) for each in processes if each.poll() is None]
    # Under a prefix that forks, the node is a child, and it too must have time to save.
    children = [child for each in running for child in each.children(recursive=True)]
    for process in processes:
        process.terminate()
    deadline_s = time.monotonic() + GRACE_S
    for process in processes:
        try:
            process.wait(max(deadline_s - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    while time.monotonic() < deadline_s and any(map(_is_alive, children)):
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
