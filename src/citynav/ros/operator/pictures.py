"""The newest picture of a topic, passed from the node's thread to the server's."""

import math
import time

import cv2
import numpy as np

_ASKED_S = 5.0
# Views are small and are shown enlarged.
_FULL_COLOUR = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444


class Demand:
    """Whether anyone has asked lately. What nobody asks for need not be drawn or sent."""

    def __init__(self) -> None:
        self._asked_s = -math.inf

    def ask(self) -> None:
        self._asked_s = time.monotonic()

    def __bool__(self) -> bool:
        return time.monotonic() - self._asked_s < _ASKED_S


class Picture:
    def __init__(self) -> None:
        self.count, self._shown_s = 0, 0.0
        self._rgb: np.ndarray | None = None

    def show(self, rgb: np.ndarray | None) -> None:
        self._rgb, self._shown_s = rgb, time.monotonic()
        self.count += 1

    def summary(self) -> dict[str, float] | None:
        age_s = time.monotonic() - self._shown_s
        return None if self._rgb is None else {"count": self.count, "age_s": age_s}

    def jpeg(self) -> bytes:
        """Empty while there is no picture."""
        if (rgb := self._rgb) is None:
            return b""
        return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), _FULL_COLOUR)[1].tobytes()
