"""Working through many pictures on every core, with only a few in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from citynav.machine import cores
from citynav.progress import progress_bar

T = TypeVar("T")


def in_parallel(jobs: Iterable[Callable[[], T]], total: int, doing: str) -> Iterator[T]:
    """The jobs' results in order, behind a progress bar."""
    return in_threads(progress_bar(jobs, doing, total, unit=" pictures"))


def in_threads(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """The jobs' results in order. `Executor.map` would queue them all."""
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(cores()) as pool:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 3 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
