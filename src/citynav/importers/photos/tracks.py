"""Making shots of photos: which camera took each and when, and which were carried together."""

import logging
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import networkx as nx
import numpy as np
from scipy.spatial import KDTree

from citynav.city.geodesy import LocalFrame, wrap_deg
from citynav.importers.photos.photo import Photo, grouped, these
from citynav.importers.photos.tags import true_heading_deg
from citynav.importers.source import Reading, Shot, Skipped

_DAY_S = 86_400.0
_OLD_S, _OLD_IF_REPEATED_S = 120.0, 30.0
_SAME_CLOCK_S, _STEADY_S, _STEADY_FIXES = 2.0, 10.0, 3
_TOGETHER_S, _TOGETHER_M, _TOGETHER_SHARE = 1.5, 8.0, 0.6
_LEAST_TRAVEL_M = 4.0
_SIDES_DEG = {"front": 0, "forward": 0, "right": 90, "back": 180, "rear": 180, "left": 270}


def places_m(photos: list[Photo]) -> np.ndarray:
    """East and north `[N, 2]`."""
    lat_deg, lng_deg = np.array([(each.tags.lat_deg, each.tags.lng_deg) for each in photos]).T
    return LocalFrame(lat_deg[0], lng_deg[0]).to_xy_m(lat_deg, lng_deg)


def side_in(name: str) -> str:
    """Such as `left` or `front left`, of the last part of a path that names any."""
    for part in reversed(name.lower().split("/")):
        if words := [word for word in re.findall(r"[a-z]+", part) if word in _SIDES_DEG]:
            return " ".join(words)
    return ""


def _side_deg(side: str) -> float:
    """Clockwise from the front."""
    turns_rad = [math.radians(_SIDES_DEG[word]) for word in side.split()]
    right, ahead = sum(map(math.sin, turns_rad)), sum(map(math.cos, turns_rad))
    return float(round(math.degrees(math.atan2(right, ahead))) % 360)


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


def without_void(photos: list[Photo], skipped: Skipped) -> list[Photo]:
    """Of one camera. Some call every fix void, good or not, so that it tells nothing."""
    void = [photo for photo in photos if photo.tags.is_void]
    if len(void) == len(photos) and (len(void) == 1 or places_m(void).any()):
        logging.getLogger(__name__).warning(
            f"{these(void)}: void GPSStatus throughout; the positions are used, and may be wrong"
        )
        return photos
    for photo in void:
        skipped["no fix: GPSStatus is void"].append(photo.name)
    return [photo for photo in photos if not photo.tags.is_void]


def on_one_clock(cameras: list[list[Photo]], skipped: Skipped) -> list[list[Photo]]:
    """The receivers', where they tell it. A time is 0 if it is unknown."""
    cameras = [_without_placeholders(photos) for photos in cameras]
    leads_s = [_leads_s(photos) for photos in cameras]
    usuals_s = [
        np.quantile(each, 0.5, method="lower") if len(each) else math.nan for each in leads_s
    ]
    told_s = [usual_s for usual_s in usuals_s if math.isfinite(usual_s)]
    common_s = float(np.median(told_s)) if told_s else 0.0
    return [
        _corrected(
            photos, leads, usual if abs(usual - common_s) > _SAME_CLOCK_S else common_s, skipped
        )
        for photos, leads, usual in zip(cameras, leads_s, usuals_s, strict=True)
    ]


def _without_placeholders(photos: list[Photo]) -> list[Photo]:
    """A fix has one place, and a clock that shows one time all along a street has stopped."""
    false_fixes = {
        same[0].tags.fix_time_s
        for same in grouped(photos, lambda photo: photo.tags.fix_time_s)
        if len(same) > 1 and np.ptp(places_m(same), axis=0).max() > 30
    }
    stopped = {
        same[0].tags.time_s
        for same in grouped(photos, lambda photo: photo.tags.time_s)
        if len(same) > 2 and np.ptp(places_m(same), axis=0).max() > 50
    }
    cleared = []
    for photo in photos:
        time_s = photo.tags.time_s
        fix_time_s = 0.0 if photo.tags.fix_time_s in false_fixes else photo.tags.fix_time_s
        if time_s in stopped or (fix_time_s and photo.tags.time_is_of_file):
            time_s = 0.0
        cleared.append(photo.with_tags(time_s=time_s, fix_time_s=fix_time_s))
    return cleared


def _leads_s(photos: list[Photo]) -> np.ndarray:
    """Of the camera's clock over the receiver's, at the first picture of each fix; sorted."""
    both = (photo for photo in photos if photo.tags.time_s and photo.tags.fix_time_s)
    fixes = grouped(both, lambda photo: photo.tags.fix_time_s)
    return np.sort([min(p.tags.time_s - p.tags.fix_time_s for p in same) for same in fixes])


def _corrected(
    photos: list[Photo], leads_s: np.ndarray, usual_s: float, skipped: Skipped
) -> list[Photo]:
    uses, kept = Counter(photo.tags.fix_time_s for photo in photos), []
    for photo in photos:
        clock_s, fix_s = photo.tags.time_s, photo.tags.fix_time_s
        time_s = clock_s - usual_s if clock_s else fix_s
        # Some cameras put the local date with the receiver's time of day.
        age_s = math.remainder(time_s - fix_s, _DAY_S) if fix_s else 0.0
        if abs(age_s) > (_OLD_IF_REPEATED_S if uses[fix_s] > 1 else _OLD_S):
            first, last = np.searchsorted(leads_s, clock_s - fix_s + np.array([-1, 1]) * _STEADY_S)
            if last - first >= _STEADY_FIXES:  # fixes kept coming, so the clock was set anew
                time_s = fix_s
            elif time_s > fix_s:
                skipped["a fix much older than the picture"].append(photo.name)
                continue
            else:
                time_s = fix_s
        kept.append(photo.with_tags(time_s=time_s))
    return kept


def in_order(photos: list[Photo]) -> list[Photo]:
    """Of one camera. Where neither times nor names give a walk, the time becomes NaN."""
    warn = logging.getLogger(__name__).warning
    saved = [each for each in photos if each.tags.time_is_of_file and not each.tags.fix_time_s]
    if saved and not _is_walk(sorted(saved, key=lambda photo: photo.tags.time_s)):
        names = {photo.name for photo in saved}
        photos = [each.with_tags(time_s=0.0) if each.name in names else each for each in photos]
    untimed = [photo for photo in photos if not photo.tags.time_s]
    if len(untimed) < 2:
        return photos
    if _is_walk(untimed):
        warn(f"{these(untimed)} have no times: they are linked in the order of their names")
        return photos
    warn(f"{these(untimed)} have no times, and their names give no walk: they are linked by place")
    return [each if each.tags.time_s else each.with_tags(time_s=math.nan) for each in photos]


def _is_walk(photos: list[Photo]) -> bool:
    """Not if many steps pass nearer places by, and are about as long as in a shuffled order."""
    xy_m = places_m(photos)
    distinct_m = np.unique(xy_m, axis=0)
    if len(distinct_m) < 4:
        return True
    nearest_m = np.median(KDTree(distinct_m).query(distinct_m, k=[2])[0])
    pairs_m = xy_m[np.random.default_rng(0).integers(len(xy_m), size=(2, 1000))]
    shuffled_m = np.median(np.linalg.norm(pairs_m[0] - pairs_m[1], axis=1))
    step_m = np.quantile(np.linalg.norm(np.diff(xy_m, axis=0), axis=1), 0.7)
    return bool(step_m < 2.5 * nearest_m or step_m < 0.5 * shuffled_m)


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


def shots_of(rig: list[list[Photo]], how: Reading, trust_zeros: bool) -> Iterator[Shot]:
    """Of the cameras that one body carried."""
    sides = [side_in(photos[0].tags.camera) if photos[0].span_deg < 360 else "" for photos in rig]
    is_named = len(set(sides)) > 1
    headings_deg = [_headings_deg(photos, how, trust_zeros) for photos in rig]
    of_body = is_named and _share_headings(rig)
    for photos, side, told_deg in zip(rig, sides, headings_deg, strict=True):
        mount_deg = _side_deg(side) if is_named else 0.0
        needs_course = _needs_course(photos)
        for photo, heading_deg in zip(photos, told_deg, strict=True):
            tags = photo.tags
            if math.isnan(heading_deg) and needs_course:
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


def _needs_course(photos: list[Photo]) -> bool:
    """A receiver's course stands in only where one camera's positions give no travel."""
    is_unordered = all(math.isnan(photo.tags.time_s) for photo in photos)
    is_still = np.ptp(places_m(photos), axis=0).max() < _LEAST_TRAVEL_M
    return (is_unordered or is_still) and any(photo.tags.course_deg > 0 for photo in photos)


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
    """One camera's, from true north. They are NaN if it wrote 0 for want of a compass."""
    are_zeros = len(photos) > 1 and not any(photo.tags.heading_deg for photo in photos)
    if trust_zeros or how.heading != "auto" or not are_zeros:
        return [true_heading_deg(photo.tags) for photo in photos]
    logging.getLogger(__name__).warning(
        f"{these(photos)} all claim to face north, as cameras without a compass do, so their"
        " headings are not used; if they do face north, give --heading recorded"
    )
    return [math.nan] * len(photos)
