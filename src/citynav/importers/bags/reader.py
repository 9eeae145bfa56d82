"""ROS 1 and ROS 2 bags as recordings, one for each drive."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.mounts import angles_of, tilt_of
from citynav.city.cameras.patches import Optics, Patch, Tilt, enough_px, patch_of
from citynav.city.cameras.pictures import WHOLE, Cover, PictureError, is_two_to_one
from citynav.city.places import NAMING_TOPIC, checked_name
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.bags.drives import IMAGES, Bag, open_drives
from citynav.importers.bags.messages import frame_rgb, frame_size
from citynav.importers.bags.motion import Motion, at_times, read_motion
from citynav.importers.bags.poses import MOST_GAP_S
from citynav.importers.bags.topics import Camera, choose_topics
from citynav.importers.bags.video import Video, image_of
from citynav.importers.source import Decode, NamedShot, Reading, Recording, Shot, Skipped

MAX_MESSAGES = 10_000_000
_log = logging.getLogger(__name__)


@contextmanager
def open_bags(paths: Sequence[Path], how: Reading) -> Iterator[list[Recording]]:
    """A shot's name is `frame` and its number on its topic, after its camera's name in a rig."""
    with ExitStack() as opened:
        bags, recordings = open_drives(paths, opened), []
        with_pictures = [bag for bag in bags if bag.topics(*IMAGES)]
        known = {topic.lstrip("/") for bag in bags for topic in bag.kinds}
        for bag in bags:
            if with_pictures and bag not in with_pictures and bag.path not in paths:
                _log.warning(f"left out {bag.path}, which has no camera")
                continue
            of_others = known - {topic.lstrip("/") for topic in bag.kinds}
            named = tuple(name for name in how.topic if name.lstrip("/") not in of_others)
            recordings.append(_recording(bag, replace(how, topic=named)))
        yield recordings


def _recording(bag: Bag, how: Reading) -> Recording:
    topics, skipped = choose_topics(bag, how), Skipped()
    cameras = {camera.topic: camera for camera in topics.cameras}
    read = *cameras, topics.position, topics.imu, topics.odometry
    total = sum(bag.counts[topic] for topic in read if topic)
    if total > MAX_MESSAGES:
        raise CitynavError(
            f"{bag.path} has {total:,} frames, fixes and turns, more than the {MAX_MESSAGES:,}"
            " allowed"
        )
    videos = {each.topic: Video(bag, each.topic) for each in topics.cameras if each.is_video}
    motion, shots, tilts = read_motion(bag, topics, videos, how, skipped), [], {}
    if not any(each.is_sphere for each in topics.cameras) and len(bag.topics(*IMAGES)) > len(
        cameras
    ):
        _log.warning(
            f"{bag.path}: of its pictures, {' and '.join(cameras)} were taken; --topic chooses"
        )
    labels = {
        topic: re.sub(r"\W+", "_", topic).strip("_") if len(cameras) > 1 else ""
        for topic in cameras
    }
    for topic, camera in cameras.items():
        for shot, tilt in _shots(camera, labels[topic], bag.path.name, motion):
            if np.isnan(shot.lat_deg):
                skipped["frames with no fix near them in time"].append(shot.name)
            else:
                shots.append(shot._replace(heading_deg=np.nan) if how.heading == "travel" else shot)
                tilts[shot.name] = tilt
    if not shots:
        topic, (_, frames_s) = next(iter(motion.frames.items()))
        raise CitynavError(
            f"{bag.path}: no frame lies between fixes at most {MOST_GAP_S:g} s apart; {topic} is"
            f" stamped from {frames_s[0]:.0f} to {frames_s[-1]:.0f} s, and {topics.position} from"
            f" {motion.places[0, 0]:.0f} to {motion.places[-1, 0]:.0f} s"
        )

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        wanted, numbers = set(names), Counter[str]()
        for topic, video in videos.items():
            own = [n for n in video.numbers.tolist() if _name(labels[topic], n) in wanted]
            for number, frame in video.frames(own):
                name = _name(labels[topic], number)
                yield name, partial(_patch, bag, cameras[topic], frame, tilts[name])
        for topic, _, raw in bag.rows(cameras.keys() - videos.keys()):
            if (name := _name(labels[topic], numbers[topic])) in wanted:
                wanted.remove(name)
                yield name, partial(_patch, bag, cameras[topic], raw, tilts[name])
            if not wanted:
                return
            numbers[topic] += 1

    first = next(iter(cameras))
    names = {number: _name(labels[first], number) for number in motion.frames[first][0].tolist()}
    places = _places(bag, first, {n: name for n, name in names.items() if name in tilts}, skipped)
    shots.sort(key=lambda shot: shot.time_s)
    return Recording(bag.path, shots, decoders, skipped, places)


def _shots(camera: Camera, label: str, track: str, motion: Motion) -> Iterator[tuple[Shot, Tilt]]:
    numbers, times_s = motion.frames[camera.topic]
    mounting = Rotation.identity() if camera.mounting is None else camera.mounting
    yaw_deg, body_deg = np.full(len(times_s), np.nan), np.zeros((len(times_s), 3))
    is_aimed = camera.mounting is not None or not label  # a lone camera is taken to face forward
    if len(motion.yaws) and is_aimed:
        yaw_deg = at_times(motion.yaws, times_s)[:, 0]
    if len(motion.tilts) and is_aimed:
        body_deg[:, 1:] = np.nan_to_num(at_times(motion.tilts, times_s))
    angles_deg = angles_of(Rotation.from_euler("ZYX", body_deg, degrees=True) * mounting)
    headings_deg = (90 - yaw_deg - angles_deg[:, 0]) % 360
    rig = label, round(-float(angles_of(mounting)[0]), 6) % 360, camera.span_deg()
    rows = np.column_stack([times_s, headings_deg, motion.places_at(times_s)]).tolist()
    for number, (time_s, heading_deg, lat, lng, error_m), angles, odometry in zip(
        numbers, rows, angles_deg, motion.odometry_at(times_s).tolist(), strict=True
    ):
        body = tuple(odometry), camera.offset_m, motion.is_dead_reckoned
        placed = _name(label, number), track, time_s, lat, lng, heading_deg
        yield Shot(*placed, *rig, error_m, "", *body), tilt_of(angles)


def _places(bag: Bag, topic: str, names: dict[int, str], skipped: Skipped) -> list[NamedShot]:
    """A name goes to the last frame on `topic` before it, or to the nearest of those in `names`."""
    naming = [t for t in bag.topics("std_msgs/String") if t.rpartition("/")[2] == NAMING_TOPIC]
    if not (naming and names):
        return []
    places, number, usable = [], -1, np.sort(list(names))
    for source, received_ns, raw in bag.rows([topic, *naming]):
        if source == topic:
            number += 1
            continue
        shot = names[usable[abs(usable - number).argmin()]]
        try:
            places.append(
                NamedShot(checked_name(getattr(bag.parsed(source, raw), "data", "")), shot)
            )
        except CitynavError:
            skipped["names that no place can have"].append(f"at {received_ns / 1e9:.2f} s")
    return places


def _patch(bag: Bag, camera: Camera, raw: bytes | av.VideoFrame, tilt: Tilt, band: Band) -> Patch:
    message = image_of(raw) if isinstance(raw, av.VideoFrame) else bag.parsed(camera.topic, raw)
    if message is None:
        raise PictureError("damaged messages")
    width, height = frame_size(message)
    optics: Optics = camera.lens or _cover(width, height)
    if camera.lens and abs(width / height * camera.size[1] / camera.size[0] - 1) > 0.02:
        raise PictureError(f"{width}x{height} is not the shape of the camera's first frame")
    return patch_of(frame_rgb(message, enough_px(optics, band)[0]), optics, band, tilt)


def _cover(width: int, height: int) -> Cover:
    """Of a frame that goes all the way round, with the horizon in its middle."""
    if is_two_to_one(width, height):
        return WHOLE
    if width < 2 * height:
        raise PictureError(f"{width}x{height} is no panorama")
    return Cover.all_round(width, height)


def _name(label: str, number: int) -> str:
    return f"{label}_frame{number:06d}" if label else f"frame{number:06d}"
