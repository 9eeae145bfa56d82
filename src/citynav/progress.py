"""Progress bars in a terminal or a notebook, and lines in a log."""

import sys
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

_FIRST_LINE_S, _LONGEST_SILENCE_S = 5.0, 30.0


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """Make a tqdm bar on standard error, which prints whole lines if that is a log."""
    if "ipykernel" in sys.modules and find_spec("ipywidgets"):
        from tqdm.notebook import tqdm as widget

        return widget(*arguments, **options)
    if "ipykernel" in sys.modules or sys.stderr.isatty():
        return tqdm(*arguments, **options)
    return _Lines(*arguments, **options | {"leave": False, "miniters": 0, "ascii": True})


class _Lines(tqdm):
    """Progress as lines in a log, printed after 5, 10, 20, 40, 70 s and so on."""

    _printed_s = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        state = self.format_dict
        silence_s = min(max(self._printed_s, _FIRST_LINE_S), _LONGEST_SILENCE_S)
        if msg is None and state["elapsed"] >= self._printed_s + silence_s:
            self._printed_s = state["elapsed"]
            print(self.format_meter(**state | {"ncols": None}), file=self.fp, flush=True)
