"""Choosing a bag's position, compass and cameras, with their optics and mountings."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.looks import is_twin_fisheye
from citynav.city.cameras.mounts import OPTICAL, angles_of, tilt_of
from citynav.city.cameras.patches import Lens, lens_of, patch_of
from citynav.city.cameras.pictures import PictureError, is_two_to_one
from citynav.city.geodesy import LocalFrame
from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.bags import messages
from citynav.importers.bags.drives import FIX, IMAGES, IMU, INFO, POSES, TF, Bag
from citynav.importers.bags.poses import Transforms
from citynav.importers.bags.video import first_image, is_video
from citynav.importers.source import Reading, have_open_seams

_DEPTH = re.compile(
    r"depth(?!ai|_?cam.*(rgb|color))|disparity|confidence|(range|signal|reflec|nearir)_image"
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
    lens: Lens | None  # None for a panoramic camera
    lack: str  # why a flat camera has no lens, and is unusable
    mounting: Rotation | None  # from the picture's ahead, left and up to the body's
    offset_m: tuple[float, ...]  # ahead of the body's middle, and to its left
    is_grey: bool
    is_video: bool

    @property
    def is_sphere(self) -> bool:
        return not (self.lens or self.lack)

    @property
    def turn(self) -> Rotation:
        """Its mounting, or else forward."""
        return Rotation.identity() if self.mounting is None else self.mounting

    @property
    def ahead(self) -> np.ndarray:
        return self.turn.apply([1, 0, 0])

    def span_deg(self) -> float:
        """How much it sees of the horizon, or else of the band around it."""
        if not self.lens:
            return 360.0
        blank = np.zeros((2, 2, 3), np.uint8)
        seen = patch_of(blank, self.lens, DEFAULT_BAND, tilt_of(angles_of(self.turn))).seen
        horizon = seen[len(seen) // 2]
        return 360 * float((horizon if horizon.any() else seen.any(axis=0)).mean())


class Topics(NamedTuple):
    cameras: list[Camera]
    position: str
    imu: str  # empty if there is none
    odometry: str  # the base's own, beside a position from elsewhere; or empty
    frames: dict[str, tuple[str, str]]  # the frame and the child frame of each pose and IMU
    tf: Transforms
    origin: LocalFrame | None  # unless the positions are GPS fixes

    @property
    def names(self) -> list[str]:
        cameras = (each.topic for each in self.cameras)
        return [name for name in (*cameras, self.position, self.imu, self.odometry) if name]


def choose_topics(bag: Bag, named: Collection[str], how: Reading) -> Topics:
    """Chooses the `named` topics, which have no leading slash, and otherwise the best ones."""
    asked = {topic for topic in bag.kinds if topic.lstrip("/") in named}
    fixes = [topic for topic in bag.topics(FIX) if any(map(messages.has_fix, bag.messages(topic)))]
    by_pose = not fixes or bool(asked & {*bag.topics(*POSES, TF)})
    tf = Transforms(bag, whole_path=by_pose and bool(how.origin or how.extended))
    notes: dict[str, str] = {}
    cameras = _find_cameras(bag, tf, asked, how.field_of_view, notes)
    poses = _poses(bag, tf, asked)
    imus = {
        topic: (message.header.frame_id, "")
        for topic in bag.topics(IMU)
        for message in filter(messages.has_orientation, bag.messages(topic, _SAMPLED))
    }
    listing = "its topics are " + ", ".join(
        f"{topic} ({', '.join(filter(None, [kind.rpartition('/')[2], notes.get(topic)]))})"
        for topic, kind in bag.kinds.items()
    )
    usable = (*(each.topic for each in cameras), *bag.topics(FIX), *poses, *imus)
    if unusable := {*named} - {topic.lstrip("/") for topic in usable}:
        raise CitynavError(
            f"--topic /{min(unusable)} is no camera, NavSatFix, pose or Imu with an orientation in"
            f" {bag.path}: {listing}"
        )
    needed = {"camera": cameras, "odometry or pose, and no NavSatFix": poses or bag.topics(FIX)}
    if lacking := [what for what, found in needed.items() if not found]:
        raise CitynavError(f"{bag.path} has no {' and no '.join(lacking)}: {listing}")
    position, origin = next(iter(poses), ""), None
    if not by_pose:
        position = _only(bag, [t for t in bag.topics(FIX) if t in asked] or fixes)
        if how.origin:
            bag.warn(f"it is placed by {position}; --origin is for a pose named with --topic")
    elif not poses:
        raise CitynavError(f"{bag.path}: no message on {' or '.join(bag.topics(FIX))} has a fix")
    # The pictures can place odometry in the city that it extends.
    elif zero := how.origin or ("odom" in poses[position][0] and how.extended):
        origin = LocalFrame(*zero)
    else:
        raise CitynavError(
            f"{bag.path} has no fix to go by, but poses on {position}: give --origin"
            " LAT,LNG, the place at which they are zero, or one near the drive if they are UTM"
        )
    is_needless = len(imus) > 1 and (by_pose or how.heading == "travel")
    imu = _only(bag, asked & {*imus} or ([] if is_needless else imus))
    wheels = (t for t in poses if bag.kinds[t] == POSES[0] and "odom" in poses[t][0])
    odometry = next((topic for topic in wheels if topic != position), "")
    cameras = _choose_cameras(bag, cameras, asked, how.heading != "recorded")
    return Topics(cameras, position, imu, odometry, poses | imus, tf, origin)


def _only(bag: Bag, found: Collection[str]) -> str:
    if len(found) > 1:
        raise CitynavError(f"{bag.path} has {' and '.join(sorted(found))}: choose one with --topic")
    return next(iter(found), "")


def _poses(bag: Bag, tf: Transforms, asked: set[str]) -> dict[str, tuple[str, str]]:
    """The topics that say where the robot is, the best first, with their frame and child frame."""
    frames = {
        topic: (message.header.frame_id, getattr(message, "child_frame_id", ""))
        for topic in bag.topics(*POSES)
        if topic in asked or (bag.counts[topic] > 1 and not _NOT_THE_ROBOT.search(topic))
        for message in bag.messages(topic, _SAMPLED)
    }
    if len(tf.path):
        frames |= {t: (tf.world, "") for t in bag.topics(TF) if not t.endswith("static")}
    ranked = sorted(
        frames,
        key=lambda topic: (
            topic not in asked,
            not frames[topic][0].endswith(("map", "world")),
            "odom" in frames[topic][0],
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
    """The topics that show photographs. `notes` gains a few words on each topic of pictures."""
    firsts, cameras = {}, []
    for topic in bag.topics(*IMAGES):
        try:
            size = messages.frame_size((samples := _samples(bag, topic))[0])
        except PictureError as error:
            notes[topic] = str(error)
            continue
        notes[topic] = f"{size[0]}x{size[1]}"
        if topic in asked or not _DEPTH.search(topic.lower()):
            firsts[topic] = samples, size
    plain = {t: firsts[t] for t in firsts if t in asked or not _DERIVED.search(t.lower())}
    firsts = plain or firsts
    early = {topic: list(bag.messages(topic, _SAMPLED)) for topic in bag.topics(INFO)}
    infos = {topic: max(each, key=messages.is_calibrated) for topic, each in early.items() if each}
    has_flat = any(not is_two_to_one(*size) for _, size in firsts.values())
    for topic, (samples, size) in firsts.items():
        frame, lens, lack = samples[0].header.frame_id, None, ""
        info = _info_of(topic, frame, infos)
        if info is None and len(infos) == len(firsts) == 1 and has_flat:
            [info] = infos.values()
        try:
            lens = messages.calibrated_lens(info, topic, size)
        except ValueError as error:
            lack = str(error)
        is_band = size[0] > 2 * size[1] and (topic in asked or field_deg == 360)
        is_flat = lens or (field_deg and (topic in asked or not has_flat))
        is_sphere = (is_band or is_two_to_one(*size)) and (field_deg == 360 or not is_flat)
        pictures = _decoded(samples) if is_sphere or is_two_to_one(*size) else []
        if is_two_to_one(*size) and not lens and any(map(is_twin_fisheye, pictures)):
            notes[topic] += ", twin fisheye pictures, which must first be stitched into a panorama"
            continue
        is_guess = is_sphere and field_deg != 360 and not messages.is_spherical(info)
        if is_guess and have_open_seams(pictures):
            is_sphere, lack = False, "its left and right edges do not meet"
        if is_sphere:
            lens, lack = None, ""
        elif not lens and field_deg and field_deg < 360:
            lens, lack = lens_of(*size, field_deg), ""
        mount = tf.camera_mount(frame)
        turn, offset_m = (mount.turn, tuple(mount.xyz_m[:2])) if mount else (None, (0.0, 0.0))
        sort = messages.is_grey(samples[0]), is_video(bag, topic)
        cameras.append(Camera(topic, size, lens, lack, turn, offset_m, *sort))
    return _with_optical_rotation(cameras)


def _samples(bag: Bag, topic: str) -> list[Any]:
    """A topic's first few pictures. A `PictureError` says why it has none."""
    if is_video(bag, topic):
        return [first_image(bag, topic)]
    found, fault = [], PictureError("damaged messages")
    for message in bag.messages(topic, _SAMPLED):
        try:
            messages.frame_size(message)
            found.append(message)
        except PictureError as error:
            fault = error
        if len(found) == 3:
            break
    if not found:
        raise fault
    return found


def _decoded(samples: list[Any]) -> list[np.ndarray]:
    pictures = []
    for message in samples:
        with suppress(PictureError):
            pictures.append(messages.frame_rgb(message, 256))
    return pictures


def _info_of(topic: str, frame: str, infos: dict[str, Any]) -> Any:
    """The `camera_info` beside a topic, or else one of its frame; None if there is neither."""
    stem = re.sub(f"/({_TRANSPORTS})$", "", topic)
    same_frame = [name for name, info in infos.items() if frame and info.header.frame_id == frame]
    folders = stem, stem.rpartition("/")[0]
    near = [name for folder in folders for name in infos if name.rpartition("/")[0] == folder]
    # Topics such as /pano and /front share a namespace, but not its camera_info.
    by_name = near if "image" in stem.rpartition("/")[2] else [n for n in near if stem + "/" in n]
    found = [name for name in near if name in same_frame] or by_name or same_frame
    return infos[found[0]] if found else None


def _with_optical_rotation(cameras: list[Camera]) -> list[Camera]:
    """If all point at the sky or the ground, and one has x ahead, their frames are not optical.

    A camera that really points so has the top of its picture ahead, or a lens for the horizon.
    """
    frames = {c.topic: c.mounting * OPTICAL.inv() for c in cameras if c.mounting is not None}
    axes = np.array([frame.as_matrix().diagonal() for frame in frames.values()]).reshape(-1, 3)
    is_unrotated = (abs(axes[:, 2]) > 0.7).all() and (axes[:, 0] > 0.7).any()
    if not is_unrotated or any(each.lens and each.span_deg() > 180 for each in cameras):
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
            bool(each.lack),
            each.is_grey,
            "right" in each.topic,
            bag.counts[each.topic] < most / 2,
            -each.size[0],
            each.is_video,
            len(each.topic),
        )
    )
    chosen: list[Camera] = []
    for camera in cameras:
        if not any(_are_twins(camera, other, by_mounting=not named) for other in chosen):
            chosen.append(camera)
    ahead = [each for each in chosen if re.search("front|forward", each.topic)]
    if len(ahead) == 1 and not (named or chosen[0].is_sphere) and chosen[0].mounting is None:
        chosen = ahead
    # The pictures may yet show which way the cameras of a named rig point.
    is_unaimed = any(each.mounting is None for each in chosen) and not (named and is_checked)
    if len(chosen) > 1 and (is_unaimed or any(each.is_sphere for each in chosen)):
        why = "" if chosen[0].is_sphere else ", and no /tf_static says which way each points"
        topics = " and ".join(sorted(each.topic for each in chosen))
        raise CitynavError(f"{bag.path} has {topics}{why}: choose one with --topic")
    for camera in chosen:
        if not camera.span_deg():
            raise CitynavError(
                f"{bag.path}: its transforms make {camera.topic} point straight"
                f" {'up' if camera.ahead[2] > 0 else 'down'}, where it sees no street: correct"
                " /tf_static, or choose another camera with --topic"
            )
        if camera.lack:
            raise CitynavError(
                f"{bag.path}: {camera.topic} is no panorama, at {camera.size[0]}x{camera.size[1]},"
                f" and {camera.lack}: give --field-of-view, in degrees across the picture"
            )
    return chosen


def _likely(cameras: list[Camera]) -> list[Camera]:
    """Prefers cameras that are level, calibrated, in colour and mounted, in that order."""
    for wish in (
        lambda each: abs(each.ahead[2]) < np.sin(np.radians(_MOST_PITCH_DEG)),
        lambda each: each.lens,
        lambda each: not each.is_grey,
        lambda each: each.mounting is not None,
    ):
        cameras = list(filter(wish, cameras)) or cameras
    return cameras


def _are_twins(one: Camera, other: Camera, by_mounting: bool) -> bool:
    """Whether they are one camera's pictures in two forms or, `by_mounting`, face the same way."""
    if _VARIANT.sub("", one.topic.lower()) == _VARIANT.sub("", other.topic.lower()):
        return True
    if not by_mounting or one.is_sphere or one.mounting is None or other.mounting is None:
        return False
    return bool(one.ahead @ other.ahead > np.cos(np.radians(_SAME_WAY_DEG)))
