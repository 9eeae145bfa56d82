"""Telling spheres, cube maps, flat pictures and twin fisheyes apart."""

import logging
import math
import posixpath
from collections.abc import Callable, Mapping

import numpy as np

from citynav.city.cameras import looks
from citynav.city.cameras.cubes import grid_of, is_cube
from citynav.city.cameras.lens import lens_of
from citynav.city.cameras.patches import LEVEL
from citynav.city.cameras.pictures import WHOLE, is_two_to_one
from citynav.importers.photos.files import UNSTITCHED
from citynav.importers.photos.optics import all_round
from citynav.importers.photos.photo import Photo, grouped, sample
from citynav.importers.source import Skipped

NO_FIELD = "flat pictures that do not tell their field of view: give --field-of-view"
_VISIBLE_TILT_DEG = 3.0


def with_panoramas(
    photos: list[Photo], fields_deg: Mapping[str, float | None], skipped: Skipped
) -> list[Photo]:
    """Gives panoramas their optics. Of pictures that are alike only a few are looked at.

    `fields_deg` has, by name, the field of view that the user gave.
    """
    found: dict[str, Photo] = {}
    for alike in grouped(photos, lambda p: (*_kind(p), p.is_cube, fields_deg[p.name])):
        first, field_deg = alike[0], fields_deg[alike[0].name]
        size, cover, is_flat = first.tags.size, first.tags.cover, first.tags.is_flat
        if first.is_cube:
            found |= {photo.name: photo for photo in alike}
            continue
        may_be_cube = cover is None and field_deg in (None, 360) and grid_of(*size)
        if may_be_cube and _most_show(alike, is_cube):
            found |= {p.name: p._replace(optics=WHOLE, is_cube=True) for p in alike}
            continue
        if 1.7 < max(size) / min(size) < 2.1 and _those(sample(alike), looks.is_twin_fisheye):
            skipped[UNSTITCHED] += (twins := _those(alike, looks.is_twin_fisheye))
            unstitched = set(twins)
            alike = [photo for photo in alike if photo.name not in unstitched]
        has_lens = is_flat or first.tags.field_deg < 100
        by_shape = is_two_to_one(*size) and (field_deg == 360 or not (field_deg or has_lens))
        if alike and by_shape and cover is None and field_deg is None:
            _warn_of_open_seams(alike)
        for photo in alike:
            optics = photo.tags.cover or (WHOLE if by_shape else None)
            found[photo.name] = photo._replace(
                optics=optics, span_deg=360 * (optics or WHOLE).width
            )
    return [found[photo.name] for photo in photos if photo.name in found]


def with_lenses(
    photos: list[Photo], fields_deg: Mapping[str, float | None], skipped: Skipped
) -> list[Photo]:
    """Gives the rest their optics, by the user's field of view or else by their tags'."""
    kept = []
    for photo in photos:
        field_deg, size = fields_deg[photo.name] or photo.tags.field_deg, photo.tags.size
        if photo.optics is not None:
            kept.append(photo)
        elif math.isnan(field_deg):
            skipped[NO_FIELD].append(photo.name)
        else:
            optics = all_round(size) if field_deg == 360 else lens_of(*size, field_deg)
            kept.append(photo._replace(optics=optics, span_deg=field_deg))
    return kept


def without_false_tilts(photos: list[Photo]) -> list[Photo]:
    """Some cameras and editors level a sphere, and leave the tags that say how it was held."""
    level: set[str] = set()
    spheres = (photo for photo in photos if photo.optics == WHOLE and not photo.is_cube)
    for alike in grouped(spheres, _kind):
        tilted = [photo for photo in alike if math.hypot(*photo.tags.tilt) > _VISIBLE_TILT_DEG]
        votes = [
            looks.is_level_already(rgb, photo.tags.tilt)
            for photo in (sample(tilted) if tilted else [])
            if (rgb := photo.preview()) is not None
        ]
        if 2 * sum(votes) > len(votes):
            level.update(photo.name for photo in alike)
            logging.getLogger(__name__).warning(
                f"{these(alike)}: level already, so the recorded pitch and roll are not used"
            )
    return [photo.with_tags(tilt=LEVEL) if photo.name in level else photo for photo in photos]


def these(photos: list[Photo]) -> str:
    others = f" and the {len(photos) - 1:,} beside it" if photos[1:] else ""
    return photos[0].name + others


def _kind(photo: Photo) -> tuple:
    tags, suffix = photo.tags, posixpath.splitext(photo.name)[1]
    told = tags.cover is None, tags.is_flat
    return posixpath.dirname(photo.name), suffix, tags.camera, tags.size, told


def _those(photos: list[Photo], test: Callable[[np.ndarray], bool]) -> list[str]:
    return [photo.name for photo in photos if (rgb := photo.preview()) is not None and test(rgb)]


def _most_show(alike: list[Photo], test: Callable[[np.ndarray], bool]) -> bool:
    return 2 * len(_those(sample(alike), test)) > len(sample(alike))


def _warn_of_open_seams(alike: list[Photo]) -> None:
    if _most_show(alike, looks.has_open_seam):
        logging.getLogger(__name__).warning(
            f"{these(alike)} are taken for spheres by their shape, but their left and right edges"
            " do not meet; if they are flat, give --field-of-view"
        )
