"""Telling from a sample of each camera's pictures which way is up, and turning them."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from citynav.city.cameras.looks import upright_scores
from citynav.city.cameras.patches import Lens, Patch, Photograph, lens_of, patch_of, span_deg
from citynav.city.cameras.pictures import WHOLE, PictureError
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.source import Decode, Reading, Recording, Shot
from citynav.machine import in_threads

_GLANCE, _SAMPLE = 4, 24  # pictures; the rest of the sample is read only if the first leave doubt
_SPOT_DEG = 3e-5  # about 3 m: pictures of one spot are one witness
# Numbers of views, and the lead in their mean score that no upright stretch was seen to reach.
_SURE_LEADS = (1, 6, 12, _SAMPLE), (9.0, 6.0, 4.0, 2.0)
_CLEAR_LEAD = 1.5  # in the mean score, with which a glance shows that all is well
_STEEP_DEG = 60.0  # of pitch, from which a picture has no top
_POSES = "upright", "on their side", "upside down", "on their side"
_warn = logging.getLogger(__name__).warning


def upright(recording: Recording, how: Reading, band: Band) -> Recording:
    """The same, but that it gives its pictures upright, for `band` or a coarser one.

    A camera is judged when its pictures are first asked for, so none is decoded twice.
    """
    shots = {shot.name: shot for shot in recording.shots}
    turns: dict[tuple[str, str], int] = {}

    def turning(name: str, decode: Decode) -> Decode:
        extra = turns.get((shots[name].track, shots[name].camera), 0)
        return (
            partial(_turned_patch, decode, extra, how)
            if extra or how.rotate is not None
            else decode
        )

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        left, cameras = dict.fromkeys(names), defaultdict(list)
        for shot in recording.shots if how.rotate is None else ():
            if shot.name in left and (shot.track, shot.camera) not in turns:
                cameras[shot.track, shot.camera].append(shot)
        for camera, own in cameras.items():
            sample, scores = _sample(recording, own, band)
            turns[camera] = _quarter_turns(scores, recording.path, own[0].name)
            for name, result in sample.items():
                del left[name]
                yield name, turning(name, partial(_patch, result))
        for name, decode in recording.decoders(list(left)) if left else ():
            yield name, turning(name, decode)

    return replace(recording, decoders=decoders)


def turned(photograph: Photograph, quarters: int, field_deg: float | None = None) -> Photograph:
    """By so many quarter turns clockwise, in place of the whole ones in its roll.

    A lens turns with it, but one of `field_deg` then sees that across the upright picture.
    """
    rgb, optics, tilt = photograph
    tilt = tilt._replace(roll_deg=tilt.roll_deg - 90 * round(tilt.roll_deg / 90))
    if _is_sphere(photograph):
        return photograph._replace(tilt=tilt._replace(roll_deg=tilt.roll_deg + 90 * quarters))
    if isinstance(optics, Lens) and field_deg and math.isclose(span_deg(optics), field_deg):
        size = (optics.height, optics.width) if quarters % 2 else optics[:2]
        optics = lens_of(*size, field_deg, is_fisheye=bool(optics.distortion_model))
    elif isinstance(optics, Lens):
        for _ in range(quarters % 4):
            optics = optics.turned()
    return Photograph(np.ascontiguousarray(np.rot90(rgb, -quarters)), optics, tilt)


def _sample(
    recording: Recording, shots: list[Shot], band: Band
) -> tuple[dict[str, Photograph | PictureError], np.ndarray]:
    """Some of those shots' pictures by name, and the scores `[N, 4]` of their views."""
    spots = {(s.lat_deg // _SPOT_DEG, s.lng_deg // _SPOT_DEG): s.name for s in shots}
    parts = np.array_split(list(spots.values()), min(_SAMPLE, len(spots)))
    names, sample, scores = [str(part[len(part) // 2]) for part in parts], {}, []
    for some in filter(None, (names[:_GLANCE], names[_GLANCE:])):
        jobs = (partial(_judged, *each, band) for each in recording.decoders(some))
        for name, result, own in in_threads(jobs):
            sample[name] = result
            scores += own
        as_is, *others = np.mean(scores or [np.zeros(4)], axis=0)
        if as_is > max(others) + _CLEAR_LEAD:
            break
    return sample, np.reshape(scores, (-1, 4))


def _judged(
    name: str, decode: Decode, band: Band
) -> tuple[str, Photograph | PictureError, list[np.ndarray]]:
    try:
        photograph = decode(band._replace(height_px=2)).source
    except PictureError as error:
        return name, error, []
    assert photograph
    return name, photograph, [upright_scores(view) for view in _views(photograph)]


def _views(photograph: Photograph) -> list[np.ndarray]:
    """Flat pictures that turn as it does, as its roll says that they stand."""
    rgb, optics, tilt = photograph
    if not _is_sphere(photograph):
        is_steep = abs(tilt.pitch_deg) > _STEEP_DEG
        return [] if is_steep else [np.rot90(rgb, -round(tilt.roll_deg / 90))]
    level, seen, _ = patch_of(rgb, optics, Band(512, 128), tilt)
    # Ahead, and behind in a mirror, 90 degrees wide.
    views = [(level[:, at], seen[:, at]) for at in (np.arange(192, 320), np.arange(63, -65, -1))]
    views = [(view, (mask & mask[::-1]).all(axis=1)) for view, mask in views]
    return [view[rows] for view, rows in views if rows.sum() > len(rows) / 3]


def _quarter_turns(scores: np.ndarray, path: Path, first: str) -> int:
    """Those that the pictures need, clockwise, by their `scores` `[N, 4]`."""
    if not len(scores) or not (best := int(scores.sum(axis=0).argmax())):
        return 0
    leads = (scores[:, [best]] - scores).mean(axis=0) / np.interp(len(scores), *_SURE_LEADS)
    these = f"{path}: the pictures of the camera that took {first}"
    if leads[0] < 1:
        if leads[0] > 0.5:
            _warn(f"{these} may be {_POSES[best]}; if they are, give --rotate")
        return 0
    if np.delete(leads, best).min() < 0.5:
        raise CitynavError(
            f"{these} do not look upright, and it is not clear which way is up: give --rotate 90,"
            " 180 or 270 to turn them clockwise, or --rotate 0 if they are upright"
        )
    _warn(f"{these} were {_POSES[best]} and are now upright; --rotate overrules this")
    return best


def _is_sphere(photograph: Photograph) -> bool:
    """Or a part of one. A whole one whose file lies on its side turns as a flat picture does."""
    rgb, optics, _ = photograph
    return not isinstance(optics, Lens) and (optics != WHOLE or rgb.shape[1] >= rgb.shape[0])


def _patch(result: Photograph | PictureError, band: Band) -> Patch:
    if isinstance(result, PictureError):
        raise result
    return patch_of(result.rgb, result.optics, band, result.tilt)


def _turned_patch(decode: Decode, extra: int, how: Reading, band: Band) -> Patch:
    photograph = decode(band._replace(height_px=2)).source
    assert photograph
    tagged = round(photograph.tilt.roll_deg / 90)
    quarters = (tagged + extra) % 4 if how.rotate is None else how.rotate // 90
    return _patch(turned(photograph, quarters, how.field_of_view), band)
