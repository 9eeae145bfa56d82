"""Stopping tidily on Ctrl-C, a kill or a closed terminal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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
    """Within this, the signals only make the yielded function return true."""
    received: list[int] = []
    with on_stop_signals(lambda number, _frame: received.append(number), *others):
        yield lambda: bool(received)
