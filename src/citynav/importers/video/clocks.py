"""When videos began, by the clock of the track that places them."""

import logging
import math
from collections.abc import Sequence
from datetime import datetime, timezone

import numpy as np

from citynav.errors import CitynavError
from citynav.importers.video.clip import Clip
from citynav.importers.video.track import Track

_CLEARLY_MORE = 0.05  # of a video, that a track covers


def told_start_s(clip: Clip) -> float:
    """As POSIX time, by its receiver or else by its camera's clock; NaN if it has neither."""
    if _has_receivers_time(clip):
        assert clip.telemetry
        return clip.telemetry.start_s
    return clip.stamp.time_s - clip.stamp.is_end * clip.duration_s


def check_alignment(clips: Sequence[Clip], start_s: float, track: Track, is_given: bool) -> None:
    """Refuse, or warn of, a start that may be wrong for chapters that follow one another."""
    first, duration_s = clips[0], sum(clip.duration_s for clip in clips)
    tracked = f"the track runs {_span(track.time_s[0], track.time_s[-1])}"
    advice = "give --start-time, the time of the first frame by the track's clock"
    if math.isnan(start_s):
        advice = "import it by itself, with --start-time" if is_given else advice
        raise CitynavError(
            f"{first.path} lasts {duration_s:,.0f} s and does not say when it began, and {tracked}:"
            f" {advice}"
        )

    def covered(start_s: float) -> float:
        places = track.places(start_s + np.linspace(0, duration_s, 200))
        return float(np.isfinite(places[:, 0]).mean())

    spans = f"{first.path} runs {_span(start_s, start_s + duration_s)} and {tracked}"
    is_sure = is_given or _has_receivers_time(first) or first.stamp.has_zone
    share = covered(start_s)
    other_s = start_s + first.duration_s * (1 if first.stamp.is_end else -1)
    if not is_sure and covered(other_s) > max(share + _CLEARLY_MORE, 1 - _CLEARLY_MORE):
        raise CitynavError(
            f"{spans}, but it fits better if the file's time is that of its"
            f" {'start' if first.stamp.is_end else 'end'}: if so give --start-time"
            f" {_iso(other_s)}, and if not --start-time {_iso(start_s)}"
        )
    doubt = "" if is_sure else "; a file's time is often local, or that of its end"
    if not share:
        raise CitynavError(f"{spans}, with no fix during the video{doubt}: {advice}")
    if share < 1 - _CLEARLY_MORE or not is_sure:
        logging.getLogger(__name__).warning(
            f"{spans}, which places {share:.0%} of it{doubt}; if that start is wrong, {advice}"
        )


def _has_receivers_time(clip: Clip) -> bool:
    return clip.telemetry is not None and math.isfinite(clip.telemetry.start_s)


def _span(start_s: float, end_s: float) -> str:
    return f"from {_iso(start_s)} to {_iso(end_s)}"


def _iso(time_s: float) -> str:
    try:
        return f"{datetime.fromtimestamp(round(time_s), timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
    except (ValueError, OverflowError):
        return "a time outside the calendar"
