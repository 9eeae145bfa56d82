"""Making shots of photos: which camera took each, and which cameras were carried together."""

import logging
import math
import posixpath
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import networkx as nx
import numpy as np

from citynav.city.geodesy import wrap_deg
from citynav.importers.photos.clocks import places_m
from citynav.importers.photos.faces import side_deg, side_in
from citynav.importers.photos.photo import Photo, grouped
from citynav.importers.photos.projections import these
from citynav.importers.source import Reading, Shot

_TOGETHER_S, _TOGETHER_M, _TOGETHER_SHARE = 1.5, 8.0, 0.6
_LEAST_TRAVEL_M = 4.0


def by_camera(photos: list[Photo]) -> list[list[Photo]]:
    """A camera in another folder counts as another, unless each picture has a folder to itself."""
    in_folder = Counter(posixpath.dirname(photo.name) for photo in photos)

    def named(photo: Photo) -> Photo:
        folder, file = posixpath.split(photo.name)
        side = side_in(file) if photo.span_deg < 360 else ""
        # A folder with one picture from each side is a place's.
        is_place = in_folder[folder] < 2 or (side and in_folder[folder] <= 8)
        camera = "" if side == photo.tags.camera.lower() else photo.tags.camera
        return photo.with_tags(
            camera="/".join(filter(None, ["" if is_place else folder, camera, side]))
        )

    return grouped(map(named, photos), lambda photo: photo.tags.camera)


def rigs(cameras: list[list[Photo]]) -> list[list[list[Photo]]]:
    """Cameras whose times and places coincide."""
    together = nx.empty_graph(len(cameras))
    times_s = [np.array([photo.tags.time_s for photo in photos]) for photos in cameras]
    spans_s = [(each.min() - _TOGETHER_S, each.max()) for each in times_s]
    for a, b in combinations(range(len(cameras)), 2):
        overlap = spans_s[a][0] <= spans_s[b][1] and spans_s[b][0] <= spans_s[a][1]
        if overlap and _coincide(*sorted((cameras[a], cameras[b]), key=len)):
            together.add_edge(a, b)
    return [[cameras[i] for i in sorted(rig)] for rig in nx.connected_components(together)]


def _coincide(few: list[Photo], many: list[Photo]) -> bool:
    if not any(photo.tags.time_s for photo in few + many):
        sides = {side_in(photos[0].tags.camera) for photos in (few, many)}
        places = {_place(photo) for photo in many}
        shared = np.mean([_place(photo) in places for photo in few])
        return len(sides - {""}) == 2 and bool(shared >= _TOGETHER_SHARE)
    many = sorted(many, key=lambda photo: photo.tags.time_s)
    few_s, many_s = (np.array([photo.tags.time_s for photo in each]) for each in (few, many))
    few_m, many_m = np.split(places_m(few + many), [len(few)])
    then_m = np.stack([np.interp(few_s, many_s, axis) for axis in many_m.T], axis=1)
    during = (few_s >= many_s[0] - _TOGETHER_S) & (few_s <= many_s[-1] + _TOGETHER_S)
    near = np.linalg.norm(then_m - few_m, axis=1) <= _TOGETHER_M
    return bool(np.mean(during & near) >= _TOGETHER_SHARE)


def _place(photo: Photo) -> tuple[float, float]:
    return photo.tags.lat_deg, photo.tags.lng_deg


def shots_of(rig: list[list[Photo]], how: Reading, trust_zeros: bool = False) -> Iterator[Shot]:
    """Of the cameras that one body carried."""
    sides = [side_in(photos[0].tags.camera) if photos[0].span_deg < 360 else "" for photos in rig]
    is_named = len(set(sides)) > 1
    headings_deg = [_headings_deg(photos, how, trust_zeros) for photos in rig]
    of_body = is_named and _share_headings(rig)
    unaimed = [
        photos
        for photos, side, told_deg in zip(rig, sides, headings_deg, strict=True)
        if photos[0].span_deg < 360 and not side and np.isnan(told_deg).all()
    ]
    if len(unaimed) > 1 and _coincide(*sorted(unaimed[:2], key=len)):
        logging.getLogger(__name__).warning(
            f"the cameras {', '.join(photos[0].tags.camera for photos in unaimed)} have no headings"
            " and are all taken to face forward; name their folders front, left, right or back"
        )
    for photos, side, told_deg in zip(rig, sides, headings_deg, strict=True):
        mount_deg = side_deg(side) if is_named else 0.0
        for photo, heading_deg in zip(photos, told_deg, strict=True):
            tags = photo.tags
            if math.isnan(heading_deg):
                heading_deg = tags.course_deg + mount_deg
            elif of_body:
                heading_deg += mount_deg
            yield Shot(
                photo.name,
                rig[0][0].tags.camera,
                tags.time_s,
                *_place(photo),
                heading_deg % 360,
                tags.camera,
                mount_deg,
                photo.span_deg,
                tags.error_m,
                tags.credit,
            )


def with_needed_courses(photos: list[Photo]) -> list[Photo]:
    """A receiver's course stands in only where one camera's positions give no travel."""
    is_unordered = all(math.isnan(photo.tags.time_s) for photo in photos)
    is_still = np.ptp(places_m(photos), axis=0).max() < _LEAST_TRAVEL_M
    if (is_unordered or is_still) and any(photo.tags.course_deg > 0 for photo in photos):
        return photos
    return [photo.with_tags(course_deg=math.nan) for photo in photos]


def _share_headings(rig: list[list[Photo]]) -> bool:
    """Whether cameras that face different ways were all tagged with the body's heading."""
    at_once = grouped((p for photos in rig for p in photos), lambda p: (p.tags.time_s, _place(p)))
    same = [
        abs(wrap_deg([each.tags.heading_deg - group[0].tags.heading_deg for each in group])).max()
        < 1
        for group in at_once
        if len({side_in(each.tags.camera) for each in group}) > 1
    ]
    return 2 * sum(same) > len(same)


def _headings_deg(photos: list[Photo], how: Reading, trust_zeros: bool) -> list[float]:
    """One camera's, NaN where they are placeholders. Warns of whatever else is doubtful."""
    warn, told_deg = logging.getLogger(__name__).warning, [p.tags.heading_deg for p in photos]
    magnetic = [photo for photo in photos if photo.tags.heading_is_magnetic]
    if magnetic and how.heading != "travel" and not how.heading_offset:
        warn(
            f"{these(magnetic)}: headings count from magnetic north; give the declination there,"
            " east positive, as --heading-offset"
        )
    if trust_zeros or len(photos) < 2 or how.heading != "auto" or any(told_deg):
        return told_deg
    if all(photo.tags.heading_is_xmp_zero for photo in photos):
        warn(
            f"{these(photos)} all claim to face north, so the direction of travel is used; if they"
            " do, give --heading recorded"
        )
        return [math.nan] * len(photos)
    warn(f"{these(photos)} all claim to face north; if they do not, give --heading travel")
    return told_deg
