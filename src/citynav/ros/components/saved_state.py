"""What a node must still know after its launcher has restarted it."""

import json
import os
from pathlib import Path
from typing import Any

from citynav.files import replace_file
from citynav.ros.bringup.programs import STATE_VARIABLE


class SavedState:
    """It lasts as long as the launcher does. A node that was started by hand keeps nothing."""

    def __init__(self, name: str) -> None:
        folder = os.environ.get(STATE_VARIABLE)
        self._path = Path(folder, f"{name}.json") if folder else None
        self._text = self._path.read_text() if self._path and self._path.exists() else "null"

    def read(self) -> Any:
        """None at the first start."""
        return json.loads(self._text)

    def write(self, value: Any) -> None:
        if (text := json.dumps(value)) != self._text and self._path:
            replace_file(self._path, text.encode())
        self._text = text
