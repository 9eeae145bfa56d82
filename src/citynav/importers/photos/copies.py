"""Edited, converted and smaller copies of one shot."""

import math
import re
from functools import cache
from pathlib import PurePosixPath

from citynav.city.cameras.looks import is_twin_fisheye, look_alike
from citynav.importers.photos.faces import side_in
from citynav.importers.photos.files import UNSTITCHED
from citynav.importers.photos.photo import Photo, grouped
from citynav.importers.source import Skipped

_EDITED = re.compile(r"edit|copy|backup|resized|small|(^|[/_])e\d{4}")
_MOST_AT_ONCE = 16  # more of one time and place are a stuck receiver's, not copies


def without_copies(photos: list[Photo], skipped: Skipped) -> list[Photo]:
    """Of pictures with one time and place, the largest and least edited stays."""
    dropped: dict[str, str] = {}
    for twins in grouped(photos, _moment):
        if 1 < len(twins) <= _MOST_AT_ONCE:
            dropped |= _copies_among(sorted(twins, key=_rank))
    for name, why in dropped.items():
        skipped[why].append(name)
    return [photo for photo in photos if photo.name not in dropped]


def _moment(photo: Photo) -> tuple:
    tags = photo.tags
    time_s = 0 if tags.time_is_of_file else int(tags.time_s)
    return time_s, round(tags.lat_deg, 6), round(tags.lng_deg, 6)


def _rank(photo: Photo) -> tuple:
    is_edited = bool(_EDITED.search(photo.name.lower()))
    return photo.tags.cover is None, -math.prod(photo.tags.size), is_edited, len(photo.name)


def _copies_among(ranked: list[Photo]) -> dict[str, str]:
    preview = cache(lambda index: ranked[index].preview())
    dropped: dict[str, str] = {}
    for j, copy in enumerate(ranked):
        for i, best in enumerate(ranked[:j]):
            if best.name in dropped or not _may_be_copy(best, copy):
                continue
            best_rgb, copy_rgb = preview(i), preview(j)
            if best_rgb is None or copy_rgb is None:
                continue
            if is_twin_fisheye(best_rgb):
                dropped[best.name] = UNSTITCHED
            elif is_twin_fisheye(copy_rgb):
                dropped[copy.name] = UNSTITCHED
                break
            elif _is_plainly_copy(best, copy) or look_alike(best_rgb, copy_rgb):
                dropped[copy.name] = "copies of other pictures"
                break
    return dropped


def _may_be_copy(a: Photo, b: Photo) -> bool:
    """Not so a rig's other cameras, nor the next picture of a burst."""
    if a.tags.camera and b.tags.camera and a.tags.camera != b.tags.camera:
        return False
    turned = abs(a.tags.heading_deg - b.tags.heading_deg) > 1
    if a.span_deg < 360 and (turned or side_in(a.name) != side_in(b.name)):
        return False
    if _is_named_after(a, b):
        return True
    other_folder = PurePosixPath(a.name).parent != PurePosixPath(b.name).parent
    is_timed = not a.tags.time_is_of_file
    return is_timed and (other_folder or a.tags.size != b.tags.size)


def _is_named_after(a: Photo, b: Photo) -> bool:
    short, long = sorted((PurePosixPath(each.name).stem.lower() for each in (a, b)), key=len)
    return bool(re.search(rf"(?<!\d){re.escape(short)}(?!\d)", long.replace("img_e", "img_")))


def _is_plainly_copy(best: Photo, copy: Photo) -> bool:
    """Two spheres of one moment, whatever an edit did to the look of one."""
    is_lesser = copy.tags.size != best.tags.size or bool(_EDITED.search(copy.name.lower()))
    return best.span_deg == copy.span_deg == 360 and is_lesser
