"""A ROS 1 or ROS 2 bag of a drive with a panoramic camera."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from citynav.city.assembly.walks import glitches, link_shots
from citynav.city.cameras.patches import Patch
from citynav.city.geodesy import bearing_deg_from_yaw, on_earth, wrap_deg, yaw_rad_of
from citynav.city.sources.bags.cuts import check_counts, check_files
from citynav.city.sources.bags.frames import frame_band
from citynav.city.sources.bags.topics import (
    Topics,
    choose_topics,
    has_orientation,
    parsed,
    raw_messages,
)
from citynav.city.sources.recording import Decode, Recording, Shot
from citynav.city.sources.source import Reading, Skipped
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.progress import progress_bar

MAX_MESSAGES = 10_000_000
_MOST_GAP_S, _SAME_TIME_S = 3.0, 0.1
_SUSPECT_DEG, _LEAST_AGREEMENT = 20.0, 0.7


@contextmanager
def open_bag(path: Path, how: Reading) -> Iterator[Recording]:
    """A node's id is `frame` and its number on the camera's topic."""
    check_files(path)
    with reading(path):
        # Bags from before Iron hold no definitions of their types.
        bag = AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE))
        bag.open()
    with closing(bag):
        skipped = Skipped()
        with reading(path):
            check_counts(path, bag)
            topics = choose_topics(path, bag, how.topic, with_imu=how.heading != "travel")
            shots = _shots(path, bag, topics, skipped)

        def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
            wanted = set(names)
            with reading(path):
                for number, (connection, _, raw) in enumerate(raw_messages(bag, topics.camera)):
                    if _name(number) in wanted:
                        yield (
                            _name(number),
                            partial(_patch, bag.deserialize(raw, connection.msgtype)),
                        )

        if topics.imu and how.heading == "auto" and not how.heading_offset:
            _check_compass(topics.imu, shots, how.spacing)
        yield Recording(path, shots, decoders, skipped)


def _patch(message: Any, band: Band) -> Patch:
    rgb = frame_band(message, band)
    return Patch(rgb, np.ones(rgb.shape[:2], bool))


def at_times(samples: Sequence[Sequence[float]], times_s: np.ndarray) -> np.ndarray:
    """Angles in degrees `[T, K]`, from rows of a time and K angles; NaN where none is near."""
    table = np.unique(np.array(samples), axis=0)
    known_s, angles_deg = table[:, 0], np.unwrap(table[:, 1:], period=360, axis=0)
    padded_s = np.pad(known_s, 1, constant_values=(-np.inf, np.inf))
    after = known_s.searchsorted(times_s)
    since_s, until_s = times_s - padded_s[after], padded_s[after + 1] - times_s
    covered = (since_s + until_s <= _MOST_GAP_S) | (np.minimum(since_s, until_s) <= _SAME_TIME_S)
    between = np.stack([np.interp(times_s, known_s, angle) for angle in angles_deg.T], axis=1)
    return np.where(covered[:, None], wrap_deg(between), np.nan)


def _shots(path: Path, bag: AnyReader, topics: Topics, skipped: Skipped) -> list[Shot]:
    frames_s, fixes, turns = _stamped(path, bag, topics, skipped)
    if not fixes:
        raise CitynavError(f"{path}: no message on {topics.fix} has a fix")
    thrown = set(glitches([Shot("", topics.fix, t, lat, lng, 0.0) for t, lat, lng in fixes]))
    for row in sorted(thrown):
        skipped["fixes far off their track"].append(f"at {fixes[row][0]:.2f} s")
    places = at_times([fix for row, fix in enumerate(fixes) if row not in thrown], frames_s)
    if np.isnan(places).all():
        raise CitynavError(
            f"{path}: no frame lies between fixes at most {_MOST_GAP_S:g} s apart;"
            f" {topics.camera} is stamped from"
            f" {np.nanmin(frames_s):.0f} to {np.nanmax(frames_s):.0f} s, and {topics.fix} from"
            f" {min(fixes)[0]:.0f} to {max(fixes)[0]:.0f} s"
        )
    headings_deg = np.full(len(frames_s), np.nan)
    if turns:
        headings_deg = at_times(turns, frames_s)[:, 0]
    shots = []
    for number, (lat_deg, lng_deg) in enumerate(places):
        if np.isnan(frames_s[number]):
            continue
        if np.isnan(lat_deg):
            skipped["frames with no fix near them in time"].append(_name(number))
        else:
            time_s, heading_deg = frames_s[number], headings_deg[number]
            shots.append(Shot(_name(number), topics.camera, time_s, lat_deg, lng_deg, heading_deg))
    return shots


def _stamped(
    path: Path, bag: AnyReader, topics: Topics, skipped: Skipped
) -> tuple[np.ndarray, list[tuple], list[tuple]]:
    """The frames' times, NaN if damaged; rows of a time and a fix; and of a time and a turn."""
    frames_s: list[float] = []
    fixes, turns = [], []
    total = sum(bag.topics[topic].msgcount for topic in topics if topic)
    if total > MAX_MESSAGES:
        raise CitynavError(
            f"{path} has {total:,} frames, fixes and turns, more than the {MAX_MESSAGES:,} allowed"
        )
    messages = progress_bar(raw_messages(bag, *topics), "reading", total, unit=" messages")
    for connection, received_ns, raw in messages:
        if (message := parsed(bag, connection, raw)) is None:
            skipped["damaged messages"].append(f"{connection.topic} at {received_ns / 1e9:.2f} s")
            frames_s += [np.nan] * (connection.topic == topics.camera)
            continue
        stamp = message.header.stamp
        time_s = stamp.sec + stamp.nanosec / 1e9 or received_ns / 1e9
        if connection.topic == topics.camera:
            frames_s.append(time_s)
        elif connection.topic == topics.fix:
            place = message.latitude, message.longitude
            if message.status.status >= 0 and on_earth(*place) and any(place):
                fixes.append((time_s, *place))
        elif has_orientation(message):
            turns.append((time_s, bearing_deg_from_yaw(yaw_rad_of(message.orientation))))
    return np.array(frames_s), fixes, turns


def _check_compass(topic: str, shots: list[Shot], spacing_m: float) -> None:
    """Many IMUs count their yaw from wherever they were switched on."""
    told_deg = {shot.name: shot.heading_deg for shot in shots}
    travel = link_shots([shot._replace(heading_deg=np.nan) for shot in shots], spacing_m)
    off_deg = travel.heading_deg - [told_deg[name] for name in travel.ids]
    turns = np.exp(1j * np.radians(off_deg[np.isfinite(off_deg)]))
    usual = turns.mean() if len(turns) else 1
    if abs(usual) < _LEAST_AGREEMENT:
        logging.getLogger(__name__).warning(
            f"{topic} does not turn with the direction of travel: unless it is east-north-up and"
            " the robot really moved sideways or backwards, give --heading travel"
        )
    elif abs(usual_deg := np.angle(usual, deg=True)) > _SUSPECT_DEG:
        logging.getLogger(__name__).warning(
            f"{topic} points {abs(usual_deg):.0f} degrees away from the direction of travel: if the"
            f" camera faced forward, give --heading travel or --heading-offset={usual_deg:.0f}"
        )


def _name(number: int) -> str:
    return f"frame{number:06d}"
