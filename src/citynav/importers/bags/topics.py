"""Choosing a bag's position, compass and cameras, with their optics and mountings."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.looks import has_open_seam, is_twin_fisheye
from citynav.city.cameras.mounts import OPTICAL, angles_of, tilt_of
from citynav.city.cameras.patches import Lens, lens_of, patch_of
from citynav.city.cameras.pictures import PictureError, is_two_to_one
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.bags.drives import FIX, IMAGES, IMU, INFO, POSES, TF, Bag
from citynav.importers.bags.messages import (
    calibrated_lens,
    frame_rgb,
    frame_size,
    has_fix,
    has_orientation,
    is_calibrated,
    is_grey,
    is_second_of_stereo,
    is_spherical,
)
from citynav.importers.bags.poses import Transforms
from citynav.importers.bags.video import first_image, is_video
from citynav.importers.source import Reading

_DEPTH = re.compile(
    r"depth(?!ai|_?cam.*(rgb|color))|disparity|confidence"
    r"|(range|signal|reflec|nearir)_image"
)
_DERIVED = re.compile(r"mask|segment|semantic|debug")
_TRANSPORTS = "compressed_video|compressed|ffmpeg|foxglove|h26[45]"
_VARIANT = re.compile(
    rf"[/_]({_TRANSPORTS}|raw|rectified|rect|undistorted|colou?r|mono|gr[ae]y)(?![a-z])"
)
_SAMPLED = 20
_SAME_WAY_DEG, _MOST_PITCH_DEG = 15.0, 60.0
_NOT_THE_ROBOT = re.compile(r"goal|initial|target|setpoint|waypoint|clicked")


class Camera(NamedTuple):
    topic: str
    size: tuple[int, int]
    is_sphere: bool
    lens: Lens | None
    mounting: Rotation | None  # from the picture's ahead, left and up to the body's
    offset_m: tuple[float, ...]  # ahead of the body's middle, and to its left
    is_grey: bool
    is_second: bool  # of a stereo pair
    is_video: bool
    lack: str  # why a flat one has no lens

    def span_deg(self) -> float:
        """Of the horizon, or else of the band around it."""
        if not self.lens:
            return 360.0
        angles_deg = np.zeros(3) if self.mounting is None else angles_of(self.mounting)
        blank = np.zeros((2, 2, 3), np.uint8)
        seen = patch_of(blank, self.lens, DEFAULT_BAND, tilt_of(angles_deg)).seen
        horizon = seen[len(seen) // 2]
        return 360 * float((horizon if horizon.any() else seen.any(axis=0)).mean())


class Topics(NamedTuple):
    cameras: list[Camera]
    position: str
    imu: str | None
    odometry: str | None  # the base's own, beside a position from elsewhere
    tf: Transforms


def choose_topics(bag: Bag, how: Reading) -> Topics:
    """Of each kind those that serve best, or else those that are named."""
    named = {name.lstrip("/") for name in how.topic}
    asked = {topic for topic in bag.kinds if topic.lstrip("/") in named}
    fixes = [topic for topic in bag.topics(FIX) if any(map(has_fix, bag.messages(topic)))]
    by_pose = not fixes or bool(asked & {*bag.topics(*POSES, TF)})
    tf = Transforms(bag, whole_path=by_pose and how.origin is not None)
    notes: dict[str, str] = {}
    cameras = _find_cameras(bag, tf, asked, how.field_of_view, notes)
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
            " LAT,LNG, the place at which they are zero, or one near the drive if they are UTM"
        )
    else:
        position = next(iter(poses))
    if len(imus) > 1 and not asked & {*imus} and (by_pose or how.heading == "travel"):
        imus = []
    imu = _only(bag, imus, asked) if imus else None
    wheels = (t for t in poses if bag.kinds[t] == POSES[0] and "odom" in poses[t] and t != position)
    cameras = _choose_cameras(bag, cameras, asked, how.heading != "recorded")
    return Topics(cameras, position, imu, next(wheels, None), tf)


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


def _find_cameras(
    bag: Bag, tf: Transforms, asked: set[str], field_deg: float | None, notes: dict[str, str]
) -> list[Camera]:
    """All that show photographs. `notes` gains a few words on each topic of pictures."""
    firsts, infos, cameras = {}, _infos(bag), []
    for topic in bag.topics(*IMAGES):
        try:
            size = frame_size((samples := _samples(bag, topic))[0])
        except PictureError as error:
            notes[topic] = str(error)
            continue
        firsts[topic], notes[topic] = (samples, size), f"{size[0]}x{size[1]}"
    for names in (_DEPTH, _DERIVED):
        kept = {
            topic: first
            for topic, first in firsts.items()
            if topic in asked or not names.search(topic.lower())
        }
        firsts = kept if kept or names is _DEPTH else firsts
    has_flat = any(not is_two_to_one(*size) for _, size in firsts.values())
    for topic, (samples, size) in firsts.items():
        frame, lens, lack = samples[0].header.frame_id, None, ""
        info = _info_of(topic, frame, infos)
        if info is None and len(infos) == len(firsts) == 1 and has_flat:
            [info] = infos.values()
        try:
            lens = calibrated_lens(info, topic, size)
        except ValueError as error:
            lack = str(error)
        if field_deg == 360:
            is_sphere = is_two_to_one(*size) or size[0] > 2 * size[1]
        elif lens or (field_deg and (topic in asked or not has_flat)):
            is_sphere = False
        else:
            is_sphere = is_two_to_one(*size) or (topic in asked and size[0] > 2 * size[1])
        if is_two_to_one(*size) and not lens and _shown(samples, is_twin_fisheye):
            notes[topic] += ", twin fisheye pictures, which must first be stitched into a panorama"
            continue
        is_guess = is_sphere and field_deg != 360 and not is_spherical(info)
        if is_guess and 2 * _shown(samples, has_open_seam) > len(samples):
            is_sphere, lack = False, "its left and right edges do not meet"
        if not lens and field_deg and field_deg < 360:
            lens = lens_of(*size, field_deg)
        mount, is_second = tf.camera_mount(frame), is_second_of_stereo(info)
        turn, offset_m = (mount.turn, tuple(mount.xyz_m[:2])) if mount else (None, (0.0, 0.0))
        lens = None if is_sphere else lens
        sort = is_grey(samples[0]), is_second, is_video(bag, topic)
        cameras.append(Camera(topic, size, is_sphere, lens, turn, offset_m, *sort, lack))
    return _with_optical_rotation(cameras)


def _samples(bag: Bag, topic: str) -> list[Any]:
    """A topic's first few pictures. A `PictureError` says why it has none."""
    if is_video(bag, topic):
        return [first_image(bag, topic)]
    found, fault = [], PictureError("damaged messages")
    for message in bag.messages(topic, _SAMPLED):
        try:
            frame_size(message)
            found.append(message)
        except PictureError as error:
            fault = error
        if len(found) == 3:
            break
    if not found:
        raise fault
    return found


def _with_optical_rotation(cameras: list[Camera]) -> list[Camera]:
    """If all point at the sky or the ground, and one has x ahead, their frames are not optical.

    A camera that really points so has the top of its picture ahead, or a lens for the horizon.
    """
    frames = {c.topic: c.mounting * OPTICAL.inv() for c in cameras if c.mounting is not None}
    axes = np.array([frame.as_matrix().diagonal() for frame in frames.values()]).reshape(-1, 3)
    if not ((abs(axes[:, 2]) > 0.7).all() and (axes[:, 0] > 0.7).any()):
        return cameras
    if any(each.lens and each.span_deg() > 180 for each in cameras):
        return cameras
    return [each._replace(mounting=frames.get(each.topic)) for each in cameras]


def _choose_cameras(
    bag: Bag, found: list[Camera], asked: set[str], is_checked: bool
) -> list[Camera]:
    """One panoramic camera, or one flat one, or those of a rig."""
    named = [each for each in found if each.topic in asked]
    cameras = named or [each for each in found if each.is_sphere] or _likely(found)
    most = max(bag.counts[each.topic] for each in cameras)
    cameras.sort(
        key=lambda each: (
            not (each.is_sphere or each.lens),
            each.is_grey,
            each.is_second or "right" in each.topic,
            bag.counts[each.topic] < most / 2,
            -each.size[0],
            each.is_video,
            len(each.topic),
        )
    )
    chosen: list[Camera] = []
    for camera in cameras:
        if not any(_are_twins(camera, other, by_look=not named) for other in chosen):
            chosen.append(camera)
    if not named and len(chosen) > 1 and not chosen[0].is_sphere:
        ahead = [each for each in chosen if re.search("front|forward", each.topic)]
        if chosen[0].mounting is None and len(ahead) == 1:
            chosen = ahead
    # The pictures may yet show which way the cameras of a named rig point.
    is_unaimed = any(each.mounting is None for each in chosen) and not (named and is_checked)
    if len(chosen) > 1 and (is_unaimed or any(each.is_sphere for each in chosen)):
        why = "" if chosen[0].is_sphere else ", and no /tf_static says which way each points"
        topics = " and ".join(sorted(each.topic for each in chosen))
        raise CitynavError(f"{bag.path} has {topics}{why}: choose one with --topic")
    for camera in chosen:
        topic, (width, height), is_sphere, lens, *_, lack = camera
        if not camera.span_deg():
            raise CitynavError(
                f"{bag.path}: its transforms make {topic} point straight"
                f" {'up' if _ahead(camera)[2] > 0 else 'down'}, where it sees no street: correct"
                " /tf_static, or choose another camera with --topic"
            )
        if not (is_sphere or lens):
            raise CitynavError(
                f"{bag.path}: {topic} is no panorama, at {width}x{height}, and {lack}: give"
                " --field-of-view, in degrees across the picture"
            )
    return chosen


def _likely(cameras: list[Camera]) -> list[Camera]:
    """Each wish narrows the choice, unless no camera meets it."""
    for wish in (
        lambda each: (
            each.mounting is None or abs(_ahead(each)[2]) < np.sin(np.radians(_MOST_PITCH_DEG))
        ),
        lambda each: each.lens,
        lambda each: not each.is_grey,
        lambda each: each.mounting is not None,
    ):
        cameras = list(filter(wish, cameras)) or cameras
    return cameras


def _ahead(camera: Camera) -> np.ndarray:
    assert camera.mounting is not None
    return camera.mounting.apply([1, 0, 0])


def _are_twins(one: Camera, other: Camera, by_look: bool) -> bool:
    """The same pictures in two forms, or `by_look` those of two cameras that face one way."""
    names = [_VARIANT.sub("", each.topic.lower()) for each in (one, other)]
    if names[0] == names[1]:
        return True
    if not by_look or one.is_sphere:
        return False
    if one.mounting is not None and other.mounting is not None:
        return bool(_ahead(one) @ _ahead(other) > np.cos(np.radians(_SAME_WAY_DEG)))
    is_pair = names[0].replace("right", "left") == names[1].replace("right", "left")
    return one.is_second or (is_pair and bool(re.search("stereo|zed", names[0])))


def _shown(samples: list[Any], test: Callable[[np.ndarray], bool]) -> int:
    """How many of the pictures pass the `test`."""
    count = 0
    for message in samples:
        with suppress(PictureError):
            count += test(frame_rgb(message, 256))
    return count


def _infos(bag: Bag) -> dict[str, Any]:
    """Of each topic, an early message that is calibrated if any is."""
    found = {topic: list(bag.messages(topic, _SAMPLED)) for topic in bag.topics(INFO)}
    return {topic: max(infos, key=is_calibrated) for topic, infos in found.items() if infos}


def _info_of(topic: str, frame: str, infos: dict[str, Any]) -> Any:
    """The one beside the pictures, or else one of their frame; None if there is neither."""
    stem = re.sub(f"/({_TRANSPORTS})$", "", topic)
    same_frame = [name for name, info in infos.items() if frame and info.header.frame_id == frame]
    near = [
        name
        for folder in (stem, stem.rpartition("/")[0])
        for name in infos
        if name.rpartition("/")[0] == folder
    ]
    # Topics such as /pano and /front share a namespace, but not its camera_info.
    by_name = near if "image" in stem.rpartition("/")[2] else [n for n in near if stem + "/" in n]
    found = [name for name in near if name in same_frame] or by_name or same_frame
    return infos[found[0]] if found else None
