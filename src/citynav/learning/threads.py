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
    return ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(each,))
