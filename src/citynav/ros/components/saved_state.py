"""What a node must still know after a restart."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs

from citynav.files import reading, replace_file, writing
from citynav.ros.bringup.programs import STATE_VARIABLE


class SavedState:
    """A JSON value that lasts as long as the launcher. A node started by hand keeps none."""

    def __init__(self, name: str, folder: Path | str | None = None) -> None:
        folder = folder or os.environ.get(STATE_VARIABLE)
        self.path = Path(folder, f"{name}.json") if folder else None
        self._text = ""

    def read(self) -> Any:
        """None at the first start."""
        if not (self.path and self.path.exists()):
            return None
        with reading(self.path, "; delete it to start afresh"):
            return json.loads(self.path.read_bytes())

    def write(self, value: Any) -> None:
        if (text := json.dumps(value)) != self._text and self.path:
            replace_file(self.path, text.encode())
        self._text = text


def lasting_state(topic: str, name: str) -> SavedState:
    """State that outlasts the launcher and a reboot. It belongs to a topic of this ROS domain."""
    domain = os.environ.get("ROS_DOMAIN_ID") or "0"
    folder = platformdirs.user_state_path("citynav") / f"domain-{domain}" / quote(topic, safe="")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return SavedState(name, folder)
