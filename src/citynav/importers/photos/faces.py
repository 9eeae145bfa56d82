"""Files whose names say which way they face: a cube map's six, or those of a rig's cameras."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from citynav.city.cameras.pictures import WHOLE
from citynav.importers.photos.photo import Photo
from citynav.importers.source import Skipped

_WORDS = (
    "front forward f pz posz",
    "right r px posx",
    "back rear b nz negz",
    "left l nx negx",
    "up top u py posy",
    "down bottom d ny negy",
)
_FACES = {word: face for face, words in enumerate(_WORDS) for word in words.split()}
_SIDES_DEG = {"front": 0, "forward": 0, "right": 90, "back": 180, "rear": 180, "left": 270}


def side_in(name: str) -> str:
    """Such as `left` or `front left`, of the last part of a path that names any."""
    for part in reversed(name.lower().split("/")):
        if words := [word for word in re.findall(r"[a-z]+", part) if word in _SIDES_DEG]:
            return " ".join(words)
    return ""


def side_deg(side: str) -> float:
    """Clockwise from the front."""
    turns_rad = [math.radians(_SIDES_DEG[word]) for word in side.split()]
    right, ahead = sum(map(math.sin, turns_rad)), sum(map(math.cos, turns_rad))
    return float(round(math.degrees(math.atan2(right, ahead))) % 360)


def with_cubes(photos: Iterable[Photo], skipped: Skipped) -> list[Photo]:
    """Each six faces become one photo, which has the front's name and heading."""
    kept = {photo.name: photo for photo in photos}
    cubes: dict[str, dict[int, Photo]] = defaultdict(dict)
    for photo in kept.values():
        stem = posixpath.splitext(photo.name)[0].lower()
        words = [word for word in re.finditer(r"[a-z]+", stem) if word[0] in _FACES]
        if words and photo.tags.size[0] == photo.tags.size[1]:
            place = f"{stem[: words[-1].start()]}*{stem[words[-1].end() :]}"
            cubes[place].setdefault(_FACES[words[-1][0]], photo)
    any_whole = any(len(faces) == 6 for faces in cubes.values())
    for faces in cubes.values():
        if len(faces) == 6:
            front, *others = six = [faces[face] for face in range(6)]
            placed = next((each.tags for each in six if not each.tags.why_no_place), front.tags)
            tags = placed._replace(heading_deg=front.tags.heading_deg, tilt=front.tags.tilt)
            files = tuple(each.files[0] for each in six)
            kept[front.name] = Photo(front.name, files, tags, WHOLE, is_cube=True)
            for each in others:
                del kept[each.name]
        elif any_whole:
            for each in faces.values():
                skipped["cube maps that lack a face"].append(kept.pop(each.name).name)
    return list(kept.values())
