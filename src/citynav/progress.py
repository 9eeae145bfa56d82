"""Progress bars, in a terminal or a notebook."""

import sys
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm


def progress_bar(*arguments: Any, **options: Any) -> tqdm:
    """With tqdm's arguments. It is hidden where standard error is a file or a pipe."""
    if "ipykernel" not in sys.modules:
        return tqdm(*arguments, **{"disable": None} | options)
    if not find_spec("ipywidgets"):
        return tqdm(*arguments, **options)
    from tqdm.notebook import tqdm as widget

    return widget(*arguments, **options)
