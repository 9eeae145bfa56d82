"""This machine's cores and memory, and the processes, threads and signals that use them."""

import ctypes
import gc
import os
import platform
import re
import signal
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from citynav.progress import progress_bar

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_SIGEV_THREAD = 2

T = TypeVar("T")


def cores() -> int:
    """Count the cores that this process may use. Under torchrun, it is this learner's share."""
    count = len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1
    return max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@cache
def cpu_flags() -> frozenset[str]:
    """The instruction sets of an x86 processor, by Linux's names, such as `avx512_bf16`."""
    text = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    flags = re.search(r"^flags\s*:(.*)", text, re.MULTILINE)
    return frozenset(flags[1].split() if flags else ())


def use_one_core() -> None:
    """Pin this thread, and those that it starts, to one core. Only Linux can do so."""
    if platform.system() == "Linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def keep_large_blocks() -> None:
    """Stop glibc returning each batch's memory to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_TOP_PAD, 2**26)


def release_memory() -> None:
    """Return to the kernel what starting up has freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def exit_after(seconds: int, status: int) -> None:
    """Exit after so many seconds, even while C code hangs with the GIL. Only Linux can do so."""
    if platform.system() == "Linux":
        libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        exit_address = ctypes.cast(libc._exit, ctypes.c_void_p).value
        sigevent = struct.pack("liiP40x", status, 0, _SIGEV_THREAD, exit_address)
        libc.timer_create(time.CLOCK_MONOTONIC, sigevent, ctypes.byref(timer))
        libc.timer_settime(timer, 0, struct.pack("4l", 0, 0, seconds, 0), None)


def tied(command: Sequence[object]) -> list[str]:
    """Wrap a command so that it gets SIGTERM when the thread that starts it ends in any way."""
    tie = ["setpriv", "--pdeathsig", "TERM"] if platform.system() == "Linux" else []
    return [*tie, *map(str, command)]


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], object], *others: int) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    numbers = [signal.SIGINT, signal.SIGTERM, *others]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def deferred_interrupts(*others: int) -> Iterator[Callable[[], bool]]:
    """Within the block, stop signals do nothing but make the yielded function return true."""
    received: list[int] = []
    with on_stop_signals(lambda number, _frame: received.append(number), *others):
        yield lambda: bool(received)


def in_parallel(jobs: Iterable[Callable[[], T]], total: int, doing: str) -> Iterator[T]:
    """Run jobs as `in_threads` does, behind a progress bar that counts pictures."""
    return in_threads(progress_bar(jobs, doing, total, unit=" pictures"))


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Yield the jobs' results in order, with few queued at once, unlike `Executor.map`."""
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(cores()) as pool:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 3 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
