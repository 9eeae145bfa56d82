"""Choosing a bag's cameras, each once, with their optics and mountings."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from citynav.city.cameras.lens import Lens, lens_of
from citynav.city.cameras.looks import is_twin_fisheye
from citynav.city.cameras.pictures import PictureError, is_two_to_one
from citynav.errors import CitynavError
from citynav.importers.bags.bag import IMAGES, Bag
from citynav.importers.bags.frames import frame_rgb, frame_size, is_grey
from citynav.importers.bags.lenses import (
    calibrated_lens,
    info_of,
    is_second_of_stereo,
    read_infos,
)
from citynav.importers.bags.transforms import Transforms

_DEPTH = re.compile(
    r"depth(?!ai|_?cam.*(rgb|color))|disparity|confidence"
    r"|(range|signal|reflec|nearir)_image"
)
_DERIVED = re.compile(r"mask|segment|semantic|debug")
_VARIANT = re.compile(
    r"[/_](compressed|raw|rectified|rect|undistorted|colou?r|mono|gr[ae]y)(?![a-z])"
)
_SAMPLED = 20
_SAME_WAY_DEG, _MOST_PITCH_DEG = 15.0, 60.0


class Camera(NamedTuple):
    topic: str
    size: tuple[int, int]
    is_sphere: bool
    lens: Lens | None
    mounting: Rotation | None  # from the picture's ahead, left and up to the body's
    offset_m: tuple[float, ...]  # ahead of the body's middle, and to its left
    is_grey: bool
    is_second: bool  # of a stereo pair
    lack: str  # why a flat one has no lens


def find_cameras(
    bag: Bag, tf: Transforms, asked: set[str], field_deg: float | None, notes: dict[str, str]
) -> list[Camera]:
    """All that show photographs. `notes` gains a few words on each topic of pictures."""
    firsts, infos, cameras = {}, read_infos(bag), []
    for topic in bag.topics(*IMAGES):
        for message in bag.messages(topic, _SAMPLED):
            try:
                size = frame_size(message)
            except PictureError as error:
                notes[topic] = str(error)
                continue
            notes[topic] = f"{size[0]}x{size[1]}"
            firsts[topic] = message, size
            break
    for names in (_DEPTH, _DERIVED):
        kept = {
            topic: first
            for topic, first in firsts.items()
            if topic in asked or not names.search(topic.lower())
        }
        firsts = kept if kept or names is _DEPTH else firsts
    has_flat = any(not is_two_to_one(*size) for _, size in firsts.values())
    for topic, (message, size) in firsts.items():
        frame, lens, lack = message.header.frame_id, None, ""
        info = info_of(topic, frame, infos)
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
        if is_two_to_one(*size) and not lens and _shows_twin_fisheyes(bag, topic):
            notes[topic] += ", twin fisheye pictures, which must first be stitched into a panorama"
            continue
        if not lens and field_deg and field_deg < 360:
            lens = lens_of(*size, field_deg)
        mount, is_second = tf.camera_mount(frame), is_second_of_stereo(info)
        turn, offset_m = (mount.turn, tuple(mount.xyz_m[:2])) if mount else (None, (0.0, 0.0))
        lens = None if is_sphere else lens
        cameras.append(
            Camera(topic, size, is_sphere, lens, turn, offset_m, is_grey(message), is_second, lack)
        )
    return cameras


def choose_cameras(bag: Bag, found: list[Camera], asked: set[str]) -> list[Camera]:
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
    if len(chosen) > 1 and any(each.is_sphere or each.mounting is None for each in chosen):
        why = "" if chosen[0].is_sphere else ", and no /tf_static says which way each points"
        topics = " and ".join(sorted(each.topic for each in chosen))
        raise CitynavError(f"{bag.path} has {topics}{why}: choose one with --topic")
    for topic, (width, height), is_sphere, lens, *_, lack in chosen:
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


def _shows_twin_fisheyes(bag: Bag, topic: str) -> bool:
    for message in bag.messages(topic, 3):
        with suppress(PictureError):
            if is_twin_fisheye(frame_rgb(message, 256)):
                return True
    return False
