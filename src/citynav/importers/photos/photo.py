"""One photograph: whether it is a sphere, a cube map or flat, and how it is decoded."""

import logging
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from citynav.city.cameras import looks
from citynav.city.cameras.patches import LEVEL, Optics, Patch, enough_px, lens_of, patch_of
from citynav.city.cameras.pictures import (
    WHOLE,
    Cover,
    PictureError,
    faces_of,
    grid_of,
    is_cube,
    is_two_to_one,
    open_picture,
    sphere_of,
)
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.photos.tags import Tags
from citynav.importers.source import Skipped, a_few, have_open_seams

UNSTITCHED = "unstitched fisheye pictures"
NO_FIELD = "flat pictures that do not tell their field of view: give --field-of-view"
_PREVIEW_PX = 512
_VISIBLE_TILT_DEG = 3.0
_WORDS = (
    "front forward f pz posz",
    "right r px posx",
    "back rear b nz negz",
    "left l nx negx",
    "up top u py posy",
    "down bottom d ny negy",
)
_FACES = {word: face for face, words in enumerate(_WORDS) for word in words.split()}


class Photo(NamedTuple):
    name: str
    files: tuple[Path, ...]  # one, or a cube's six faces
    tags: Tags
    optics: Optics | None = None  # None until it is known
    is_cube: bool = False
    span_deg: float = 360.0
    given_field_deg: float | None = None  # by the user

    def with_tags(self, **changed: object) -> "Photo":
        return self._replace(tags=self.tags._replace(**changed))  # type: ignore[arg-type]

    def decode(self, band: Band) -> Patch:
        assert self.optics is not None
        if self.is_cube:
            return patch_of(self._cube(enough_px(WHOLE, band)[0]), WHOLE, band, self.tags.tilt)
        rgb = _rgb(self.files[0], self.tags.size, enough_px(self.optics, band)[0])
        if self.optics == WHOLE and looks.is_twin_fisheye(rgb):
            raise PictureError(UNSTITCHED)
        return patch_of(rgb, self.optics, band, self.tags.tilt)

    def preview(self) -> np.ndarray | None:
        """RGB, decoded small. None of a damaged file, which is named when it is decoded."""
        with suppress(PictureError):
            return _rgb(self.files[0], self.tags.size, _PREVIEW_PX)
        return None

    def _cube(self, width_px: int) -> np.ndarray:
        size, side_px = self.tags.size, width_px // 3
        if grid := grid_of(*size):
            return sphere_of(faces_of(_rgb(self.files[0], size, side_px * grid[0]), grid), width_px)
        return sphere_of([_rgb(file, size, side_px) for file in self.files], width_px)


def _rgb(file: Path, upright_size: tuple[int, int], width_px: int) -> np.ndarray:
    """Upright, and at least that wide if it can be. A large JPEG is decoded at a fraction."""
    with open_picture(file) as picture:
        width, height = (max(1, n * width_px // upright_size[0]) for n in picture.size)
        picture.draft("RGB", (width, height))
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


def grouped(photos: Iterable[Photo], key: Callable[[Photo], Hashable]) -> list[list[Photo]]:
    groups = defaultdict(list)
    for photo in photos:
        groups[key(photo)].append(photo)
    return list(groups.values())


def these(photos: list[Photo]) -> str:
    others = f" and the {len(photos) - 1:,} beside it" if photos[1:] else ""
    return photos[0].name + others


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


def with_panoramas(photos: list[Photo], skipped: Skipped) -> list[Photo]:
    """Gives panoramas their optics. Of pictures that are alike only a few are looked at."""
    found = {photo.name: photo for photo in photos if photo.is_cube}
    for alike in grouped((photo for photo in photos if not photo.is_cube), _kind):
        tags, field_deg = alike[0].tags, alike[0].given_field_deg
        may_be_cube = tags.cover is None and field_deg in (None, 360) and grid_of(*tags.size)
        if may_be_cube and 2 * len(_those(a_few(alike), is_cube)) > len(a_few(alike)):
            found |= {p.name: p._replace(optics=WHOLE, is_cube=True) for p in alike}
            continue
        is_wide = 1.7 < max(tags.size) / min(tags.size) < 2.1
        if is_wide and _those(a_few(alike), looks.is_twin_fisheye):
            skipped[UNSTITCHED] += (twins := _those(alike, looks.is_twin_fisheye))
            unstitched = set(twins)
            alike = [photo for photo in alike if photo.name not in unstitched]
        has_lens = tags.is_flat or tags.field_deg < 100
        by_shape = is_two_to_one(*tags.size) and (field_deg == 360 or not (field_deg or has_lens))
        is_guess = by_shape and tags.cover is None and field_deg is None
        if is_guess and have_open_seams(map(Photo.preview, a_few(alike))):
            raise CitynavError(
                f"{these(alike)}: shaped like spheres, but their left and right edges do not meet;"
                " give --field-of-view, which is 360 for spheres"
            )
        for photo in alike:
            cover = photo.tags.cover or (WHOLE if by_shape else None)
            found[photo.name] = photo._replace(optics=cover, span_deg=360 * (cover or WHOLE).width)
    return [found[photo.name] for photo in photos if photo.name in found]


def with_lenses(photos: list[Photo], skipped: Skipped) -> list[Photo]:
    """Gives the rest their optics, by the user's field of view or else by their tags'."""
    kept = []
    for photo in photos:
        field_deg, size = photo.given_field_deg or photo.tags.field_deg, photo.tags.size
        if photo.optics is not None:
            kept.append(photo)
        elif math.isnan(field_deg):
            skipped[NO_FIELD].append(photo.name)
        elif field_deg == 360:
            # One that is wider than 2:1 is a band around the horizon.
            cover = Cover.all_round(*size) if size[0] > 2 * size[1] else WHOLE
            kept.append(photo._replace(optics=cover))
        else:
            kept.append(photo._replace(optics=lens_of(*size, field_deg), span_deg=field_deg))
    return kept


def without_false_tilts(photos: list[Photo]) -> list[Photo]:
    """Some cameras and editors level a sphere, and leave the tags that say how it was held."""
    level: set[str] = set()
    spheres = (photo for photo in photos if photo.optics == WHOLE and not photo.is_cube)
    for alike in grouped(spheres, _kind):
        tilted = [photo for photo in alike if math.hypot(*photo.tags.tilt) > _VISIBLE_TILT_DEG]
        votes = [
            looks.is_level_already(rgb, photo.tags.tilt)
            for photo in a_few(tilted)
            if (rgb := photo.preview()) is not None
        ]
        if 2 * sum(votes) > len(votes):
            level.update(photo.name for photo in alike)
            logging.getLogger(__name__).warning(
                f"{these(alike)}: level already, so the recorded pitch and roll are not used"
            )
    return [photo.with_tags(tilt=LEVEL) if photo.name in level else photo for photo in photos]


def _kind(photo: Photo) -> tuple:
    tags, suffix = photo.tags, posixpath.splitext(photo.name)[1]
    told = tags.cover is None, tags.is_flat, photo.given_field_deg
    return posixpath.dirname(photo.name), suffix, tags.camera, tags.size, told


def _those(photos: list[Photo], test: Callable[[np.ndarray], bool]) -> list[str]:
    return [photo.name for photo in photos if (rgb := photo.preview()) is not None and test(rgb)]
