"""What is wrong with the nodes of one namespace."""

import re
import time
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray

from citynav.ros.interfaces.diagnostics import OK, WARN

_SILENT_S = 5.0  # each node reports once a second
_MAX_NODES, _MAX_TEXT = 100, 500
# The courier repeats its last word on a goal until the next. The page has it from `goal_status`.
_GOAL_NEWS = re.compile(r"goal (refused|failed|cancelled): ")


class Problems:
    def __init__(self, namespace: str) -> None:
        self._name = re.compile(rf"citynav: {re.escape(namespace.rstrip('/'))}/(\w+)")
        self._reports: dict[str, tuple[float, bytes, str]] = {}

    def hear(self, message: DiagnosticArray) -> None:
        for status in message.status:
            found = self._name.fullmatch(status.name)
            if found and (found[1] in self._reports or len(self._reports) < _MAX_NODES):
                self._reports[found[1]] = time.monotonic(), status.level, status.message[:_MAX_TEXT]

    def summary(self) -> list[dict[str, Any]]:
        """Errors come first."""
        problems = []
        for node, (heard_s, level, text) in self._reports.items():
            if (age_s := time.monotonic() - heard_s) > _SILENT_S:
                problems.append((False, node, f"silent for {age_s:.0f} s"))
            elif level != OK and not _GOAL_NEWS.match(text):
                problems.append((level == WARN, node, text))
        return [
            {"node": node, "level": "warning" if is_mild else "error", "text": text}
            for is_mild, node, text in sorted(problems)
        ]
