"""The present trip, pieced together from `goal_status` and `goal_feedback`."""

import math
import re
import time
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat
from std_msgs.msg import String

from citynav.city.geodesy import LocalFrame, on_earth
from citynav.ros.operator.chart import rounded

_FEEDBACK_S, _REFUSAL_S = 3.0, 6.0
# The courier words a reason for a log: "LAT, LNG is outside the trained city: THE FIGURES".
_PLACE_AND_FIGURES = re.compile(r"^-?[\d.]+, -?[\d.]+ (is [^:]+).*")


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

    @property
    def present_id(self) -> str | None:
        trip = self._trip
        return trip.id if trip and trip.state == "accepted" else None

    def is_over(self, trip_id: str) -> bool:
        """False before any trip has been heard of, since the courier may yet resume this one."""
        return self._trip is not None and self.present_id != trip_id

    def hear_status(self, message: String) -> None:
        status, trip = _Status.model_validate_json(message.data), self._trip
        is_under_way = trip and trip.state == "accepted"
        self._refused_s = -math.inf
        if status.state == "accepted":
            self._trip = status
            self._measure(status)
        elif is_under_way and self.present_id == status.id:
            self._trip, self._distance_m = status, None
        elif status.state == "refused":
            self._refusal = _PLACE_AND_FIGURES.sub(r"it \1", status.reason or "no reason given")
            self._refused_s = time.monotonic()
        elif not is_under_way:
            self._trip = status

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
            "id": trip.id,
            "state": trip.state,
            "reason": trip.reason,
            "goal_m": goal_m,
            "distance_m": self._distance_m if is_fresh else None,
        }

    def _measure(self, feedback: _Feedback) -> None:
        self._distance_m, self._measured_s = feedback.distance_m, time.monotonic()
