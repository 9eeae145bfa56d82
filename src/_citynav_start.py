"""The console scripts. They lie outside the package, whose imports Ctrl-C may interrupt."""

import os
import signal


def _exit_quietly(_number: int, _frame: object) -> None:
    os.write(2, b"citynav: interrupted\n")
    os._exit(130)


def _guard_imports() -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_quietly)


def main() -> None:
    _guard_imports()
    from citynav.cli.main import main as run

    run()


def ros() -> None:
    _guard_imports()
    from citynav.cli.main import ros as run

    run()
