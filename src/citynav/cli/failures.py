"""The one place where errors become a line on standard error."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import click

from citynav.errors import CitynavError
from citynav.machine import keep_large_blocks
from citynav.signals import on_stop_signals


@contextmanager
def one_line_failures() -> Iterator[None]:
    """Around the whole of a program."""
    keep_large_blocks()
    atexit.register(gc.freeze)  # or collecting PyTorch's objects takes a last second
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt  # unwinding, unlike dying, removes what was half written

    try:
        with on_stop_signals(interrupt):
            yield
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (Exception, KeyboardInterrupt) as error:
        # A library that is interrupted while it loads raises an error of its own.
        if received or isinstance(error, click.Abort | KeyboardInterrupt):
            _fail("interrupted", 130)
        if isinstance(error, CitynavError | OSError):
            _fail(str(error), 1)
        raise


def _fail(message: str, status: int) -> NoReturn:
    click.echo("citynav: " + " ".join(message.splitlines()), err=True)
    sys.exit(status)
