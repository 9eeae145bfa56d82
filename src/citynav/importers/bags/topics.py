"""Choosing a bag's cameras, position and compass."""

import logging
import re
from typing import Any, NamedTuple

from citynav.city.cameras.mounts import is_rotation
from citynav.city.geodesy import on_earth
from citynav.errors import CitynavError
from citynav.importers.bags.bag import FIX, IMU, POSES, TF, Bag
from citynav.importers.bags.cameras import Camera, choose_cameras, find_cameras
from citynav.importers.bags.transforms import Transforms
from citynav.importers.source import Reading

STATUS_UNKNOWN = -2  # the default since Jazzy, which some drivers never change
_VIDEO = ("FFMPEGPacket", "CompressedVideo", "theora_image_transport/Packet")
_NOT_THE_ROBOT = re.compile(r"goal|initial|target|setpoint|waypoint|clicked")
_SAMPLED = 20


class Topics(NamedTuple):
    cameras: list[Camera]
    position: str
    imu: str | None
    odometry: str | None  # the base's own, beside a position from elsewhere
    tf: Transforms


def has_orientation(imu: Any) -> bool:
    return imu.orientation_covariance[0] != -1 and is_rotation(imu.orientation)


def has_fix(fix: Any) -> bool:
    place, status = (fix.latitude, fix.longitude), fix.status.status
    return (status >= 0 or status == STATUS_UNKNOWN) and on_earth(*place) and any(place)


def choose_topics(bag: Bag, how: Reading) -> Topics:
    """Of each kind those that serve best, or else those that are named."""
    named = {name.lstrip("/") for name in how.topic}
    asked = {topic for topic in bag.kinds if topic.lstrip("/") in named}
    fixes = [topic for topic in bag.topics(FIX) if any(map(has_fix, bag.messages(topic)))]
    by_pose = not fixes or bool(asked & {*bag.topics(*POSES, TF)})
    tf = Transforms(bag, whole_path=by_pose and how.origin is not None)
    notes = {
        topic: "video, which must first be republished as pictures"
        for topic, kind in bag.kinds.items()
        if kind.endswith(_VIDEO)
    }
    cameras = find_cameras(bag, tf, asked, how.field_of_view, notes)
    poses = _poses(bag, tf, asked)
    imus = [t for t in bag.topics(IMU) if any(map(has_orientation, bag.messages(t, _SAMPLED)))]
    listing = "its topics are " + ", ".join(
        f"{topic} ({', '.join(filter(None, [kind.rpartition('/')[2], notes.get(topic)]))})"
        for topic, kind in bag.kinds.items()
    )
    usable = (*(each.topic for each in cameras), *bag.topics(FIX), *poses, *imus)
    if unusable := named - {topic.lstrip("/") for topic in usable}:
        raise CitynavError(
            f"--topic /{min(unusable)} is no camera, NavSatFix, pose or Imu with an orientation in"
            f" {bag.path}: {listing}"
        )
    needed = {"camera": cameras, "odometry or pose, and no NavSatFix": poses or bag.topics(FIX)}
    if lacking := [what for what, found in needed.items() if not found]:
        raise CitynavError(f"{bag.path} has no {' and no '.join(lacking)}: {listing}")
    if not by_pose:
        position = _only(bag, [t for t in bag.topics(FIX) if t in asked] or fixes, asked)
        if how.origin:
            logging.getLogger(__name__).warning(
                f"{bag.path} is placed by {position}; --origin is for a pose named with --topic"
            )
    elif not poses:
        raise CitynavError(f"{bag.path}: no message on {' or '.join(bag.topics(FIX))} has a fix")
    elif not (how.origin or (how.extended and "odom" in next(iter(poses.values())))):
        raise CitynavError(
            f"{bag.path} has no fix to go by, but poses on {next(iter(poses))}: give --origin"
            " LAT,LNG, the place at which they are zero"
        )
    else:
        position = next(iter(poses))
    if len(imus) > 1 and not asked & {*imus} and (by_pose or how.heading == "travel"):
        imus = []
    imu = _only(bag, imus, asked) if imus else None
    wheels = (t for t in poses if bag.kinds[t] == POSES[0] and "odom" in poses[t] and t != position)
    return Topics(choose_cameras(bag, cameras, asked), position, imu, next(wheels, None), tf)


def _only(bag: Bag, found: list[str], asked: set[str]) -> str:
    found = [name for name in found if name in asked] or found
    if len(found) > 1:
        raise CitynavError(f"{bag.path} has {' and '.join(found)}: choose one with --topic")
    return found[0]


def _poses(bag: Bag, tf: Transforms, asked: set[str]) -> dict[str, str]:
    """The topics that say where the robot is, the best first, and their frames."""
    frames = {
        topic: message.header.frame_id
        for topic in bag.topics(*POSES)
        if topic in asked or (bag.counts[topic] > 1 and not _NOT_THE_ROBOT.search(topic))
        for message in bag.messages(topic, _SAMPLED)
    }
    if path := tf.path():
        frames |= {topic: path[0] for topic in bag.topics(TF) if not topic.endswith("static")}
    ranked = sorted(
        frames,
        key=lambda topic: (
            topic not in asked,
            not frames[topic].endswith(("map", "world")),
            "odom" in frames[topic],
            bag.counts[topic] < bag.duration_s / 2,
            bag.kinds[topic] == TF,
            "filtered" not in topic,
            -bag.counts[topic],
        ),
    )
    return {topic: frames[topic] for topic in ranked}
