"""The trainer's threads on the CPU."""

from concurrent.futures import Executor, ThreadPoolExecutor

import torch

from citynav.machine import cores

THREADS = 2


def thread_pool() -> Executor:
    """Together they take every core.

    The layers are too small to keep several cores busy, so each thread takes whole batches.
    """
    each = max(1, cores() // THREADS)
    return ThreadPoolExecutor(THREADS, initializer=_set_up, initargs=(each,))


def _set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # saturated gates give many, and Intel's cores crawl on them
