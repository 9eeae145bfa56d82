"""Nodes that are forked from a server, which imports this module and so spares them seconds."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import torch._dynamo  # noqa: F401 (PyTorch's optimisers import it)
from numba.core.registry import cpu_target

from citynav.ros import node_main
from citynav.ros.training import policy, simulators, trainer  # noqa: F401

cpu_target.target_context.refresh()  # as numba does before it loads its first kernel
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload([__name__])


class ForkedNode:
    """Takes `start_node`'s arguments, and has as much of `Popen` as launchers and tests use."""

    def __init__(self, node, environment=None, prefix=()):
        assert not prefix
        arguments = node.command[node.command.index("--ros-args") - 1 :]
        process_args = arguments, {**os.environ, **node.environment, **(environment or {})}
        self._process = process = _SERVER.Process(target=_run, args=process_args, daemon=True)
        process.start()
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.returncode


def _run(arguments, environment):
    gc.freeze()  # or a collection would copy the server's memory
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    sys.argv[1:] = arguments
    node_main.main(arguments[0])


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGKILL)
