"""Weighing each camera's clock against its receiver's, and finding fixes that are not fresh."""

import logging
import math
from collections import Counter

import numpy as np
from scipy.spatial import KDTree

from citynav.city.geodesy import LocalFrame
from citynav.importers.photos.photo import Photo, grouped
from citynav.importers.photos.projections import these
from citynav.importers.source import Skipped

_DAY_S = 86_400.0
_OLD_S, _OLD_IF_REPEATED_S = 120.0, 30.0
_SAME_CLOCK_S, _STEADY_S, _STEADY_FIXES = 2.0, 10.0, 3


def places_m(photos: list[Photo]) -> np.ndarray:
    """East and north `[N, 2]`."""
    lat_deg, lng_deg = np.array([(each.tags.lat_deg, each.tags.lng_deg) for each in photos]).T
    return LocalFrame(lat_deg[0], lng_deg[0]).to_xy_m(lat_deg, lng_deg)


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
