"""Runs a graph's programs as child processes, and restarts those that fail."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from citynav.compat import python_command
from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.machine import deferred_interrupts, tied
from citynav.ros.bringup.programs import (
    GRACE_S,
    STATE_VARIABLE,
    TERMINATED_STATUS,
    Command,
    NodeSpec,
    Program,
    claim_topics,
)
from citynav.ros.dds import check_shared_memory, clean_shared_memory

Prefix = Callable[[Program], Sequence[str]]  # words before a command, such as a debugger's
MAX_FAILURES = 5
_FORGIVEN_S = 300.0
_STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP


class Supervisor(ExitStack):
    """Decides on restarts. Until it is closed, it holds the namespace and the run's folder."""

    def __init__(self, programs: Sequence[Program]) -> None:
        super().__init__()
        nodes = (each for each in programs if isinstance(each, NodeSpec))
        self._runs = [
            Path(dict(each.parameters)["run"]) for each in nodes if each.name == "trainer"
        ]
        self._failures: Counter[str] = Counter()
        self._counted_since_s, self._checkpoints = time.monotonic(), self._saved()
        with ExitStack() as claims:
            for run in self._runs:
                from citynav.learning.run import claimed  # here, to spare a robot PyTorch

                claims.enter_context(claimed(run))
            claims.enter_context(claim_topics(programs))
            clean_shared_memory()
            check_shared_memory(programs)
            state = claims.enter_context(tempfile.TemporaryDirectory(prefix="citynav-"))
            self.environment = {STATE_VARIABLE: state}
            self.push(claims.pop_all())
        self.callback(clean_shared_memory)

    def restarts(self, program: Program, status: int) -> bool:
        """Whether to restart a program. One that has finished, or has reported an error, is not."""
        if not program.restartable or status in (0, EXPLAINED_STATUS):
            return False
        now_s, saved = time.monotonic(), self._saved()
        is_long_ago = not self._runs and now_s - self._counted_since_s > _FORGIVEN_S
        if saved != self._checkpoints or is_long_ago:
            self._failures.clear()
            self._counted_since_s, self._checkpoints = now_s, saved
        self._failures[program.label] += 1
        if self._failures[program.label] >= MAX_FAILURES:
            return False
        clean_shared_memory()
        with suppress(OSError):
            print(f"{_ending(program, status)}: starting it again", file=sys.stderr, flush=True)
        return True

    def check_end(self, program: Program, status: int) -> None:
        """Raise if a program that is not to be restarted has failed."""
        if self._failures[program.label] >= MAX_FAILURES:
            raise CitynavError(f"{_ending(program, status)}, and has failed {MAX_FAILURES} times")
        if status not in (0, -signal.SIGTERM, TERMINATED_STATUS):
            raise CitynavError(_ending(program, status))

    def _saved(self) -> list[list[Path]]:
        """The runs' checkpoints. A new one shows that training advances between failures."""
        if not self._runs:
            return []
        from citynav.agents.checkpoint import list_checkpoints

        return [list_checkpoints(run) for run in self._runs]


def _ending(program: Program, status: int) -> str:
    how = f"was ended by signal {-status}" if status < 0 else f"failed with status {status}"
    return f"the {program.label} node {how}"


def run_graph(
    nodes: Sequence[Program], interrupted: Callable[[], bool], prefix_of: Prefix = lambda _: ()
) -> None:
    """Run until `interrupted`, or an essential node ends for good. Its failure is raised."""
    processes: dict[str, subprocess.Popen] = {}
    with Supervisor(nodes) as supervisor:

        def start(node: Program) -> None:
            processes[node.label] = start_node(node, supervisor.environment, prefix_of(node))

        def has_ended(node: Program) -> bool:
            if (status := processes[node.label].poll()) is None:
                return False
            if is_restarted := supervisor.restarts(node, status):
                start(node)
            return not is_restarted

        print(f"topics are under {nodes[0].namespace}", file=sys.stderr)
        try:
            for node in nodes:
                start(node)
            _watch(list(nodes), has_ended, interrupted)
        finally:
            _stop(list(processes.values()))
    for node in nodes:
        status = processes[node.label].returncode
        if node.essential and status == EXPLAINED_STATUS:
            raise SystemExit(1)
        if node.essential:
            supervisor.check_end(node, status)


def hand_over(
    programs: Sequence[Program], minutes: float | None = None, prefix_of: Prefix = lambda _: ()
) -> NoReturn:
    """Replaces this process with one that runs the graph, which frees what planning loaded."""
    fields = [[getattr(each, name) for name in Command._fields] for each in programs]
    with tempfile.TemporaryFile("w+") as file:
        json.dump([fields, {each.label: prefix_of(each) for each in programs}, minutes], file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)  # until it can hear them again
        command = [*python_command("citynav.ros.bringup.processes"), str(file.fileno())]
        os.execv(command[0], command)


def _take_over(descriptor: int) -> None:
    with open(descriptor) as file:
        fields, prefixes, minutes = json.load(file)
    end_s = time.monotonic() + 60 * (minutes or math.inf)
    # Ctrl-Z would suspend only this process, and leave the robot driving.
    with deferred_interrupts(signal.SIGTSTP) as interrupted:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)
        try:
            run_graph(
                [Command(*each) for each in fields],
                lambda: interrupted() or time.monotonic() > end_s,
                lambda program: prefixes[program.label],
            )
        except (CitynavError, OSError) as error:
            sys.exit(f"citynav: {error}")


def start_node(
    node: Program, environment: Mapping[str, str] = {}, prefix: Sequence[str] = ()
) -> subprocess.Popen:
    """Starts a node in a session of its own, so that only the launcher signals it."""
    return subprocess.Popen(
        tied([*prefix, *tied(node.command)] if prefix else node.command),  # a prefix may fork
        env={**os.environ, **node.environment, **environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def _watch(
    nodes: list[Program], has_ended: Callable[[Program], bool], interrupted: Callable[[], bool]
) -> None:
    while not interrupted():
        for node in filter(has_ended, tuple(nodes)):
            if node.essential:
                return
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


if __name__ == "__main__":
    _take_over(int(sys.argv[1]))
