"""The present trip, pieced together from `goal_status` and `goal_feedback`."""

import math
import time
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat
from std_msgs.msg import String

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.ros.operator.chart import rounded

_FEEDBACK_S, _REFUSAL_S = 3.0, 15.0


class _Feedback(BaseModel):
    id: str | None = None
    distance_m: FiniteFloat | None = None


class _Status(_Feedback):
    state: Literal["accepted", "refused", "arrived", "cancelled", "failed"]
    lat: float | None = None  # a refused goal's may be no number
    lng: float | None = None
    reason: str | None = None


class Trips:
    def __init__(self, frame: LocalFrame | None) -> None:
        self._frame = frame
        self._trip: _Status | None = None
        self._distance_m: float | None = None
        self._refusal, self._refused_s, self._measured_s = "", -math.inf, -math.inf

    def hear_status(self, message: String) -> None:
        status, trip = _Status.model_validate_json(message.data), self._trip
        if status.state == "refused":
            self._refusal, self._refused_s = status.reason or "no reason given", time.monotonic()
        elif status.state == "accepted":
            self._trip, self._refused_s = status, -math.inf
            self._measure(status)
        elif not trip or trip.state != "accepted" or trip.id == status.id:
            self._trip, self._distance_m = status, None

    def hear_feedback(self, message: String) -> None:
        feedback = _Feedback.model_validate_json(message.data)
        if self._trip and self._trip.state == "accepted" and self._trip.id == feedback.id:
            self._measure(feedback)

    def refusal(self) -> str | None:
        return self._refusal if time.monotonic() - self._refused_s < _REFUSAL_S else None

    def summary(self) -> dict[str, Any] | None:
        if not (trip := self._trip):
            return None
        goal_m, lat_deg, lng_deg = None, trip.lat, trip.lng
        if self._frame and lat_deg is not None and lng_deg is not None:
            is_place = on_earth(lat_deg, lng_deg)
            goal_m = rounded(self._frame.to_xy_m(lat_deg, lng_deg)) if is_place else None
        is_fresh = time.monotonic() - self._measured_s < _FEEDBACK_S
        return {
            "state": trip.state,
            "reason": trip.reason,
            "goal_m": goal_m,
            "distance_m": self._distance_m if is_fresh else None,
        }

    def _measure(self, feedback: _Feedback) -> None:
        self._distance_m, self._measured_s = feedback.distance_m, time.monotonic()
