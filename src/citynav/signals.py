"""Stopping tidily on Ctrl-C, a kill or a closed terminal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], object], *others: int) -> Iterator[None]:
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
    """Within this, the signals only make the yielded function return true."""
    received: list[int] = []
    with on_stop_signals(lambda number, _frame: received.append(number), *others):
        yield lambda: bool(received)
