"""The trainer's threads on the CPU."""

from concurrent.futures import Executor, ThreadPoolExecutor

import torch

from citynav.machine import cores

_MOST_THREADS = 8  # past this they wait for each other's Python
_FEWEST_ROWS = 32  # of a shard, for its matrix products to repay the adding up of gradients


def threads() -> int:
    return min(max(cores(), 2), _MOST_THREADS)


def thread_pool() -> Executor:
    """Together they take every core.

    The layers are too small to keep several cores busy, so each thread takes whole batches.
    """
    each = max(1, cores() // threads())
    return ThreadPoolExecutor(threads(), initializer=_set_up, initargs=(each,))


def shards(rows: int, device: torch.device) -> int:
    """Into how many parts to cut a batch of so many views or agents."""
    return max(1, min(threads(), rows // _FEWEST_ROWS)) if device.type == "cpu" else 1


def _set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # saturated gates give many, and Intel's cores crawl on them
