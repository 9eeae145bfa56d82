"""An existing city as a recording, so that later ones can extend it."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from citynav.city.cameras.patches import Patch, patch_of, span_deg
from citynav.city.geodesy import direction, wrap_deg
from citynav.city.keyframes import Keyframes
from citynav.city.places import read_places
from citynav.city.store import RUNS_CITY, City, is_city, open_city
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.importers.source import STORED_ERROR_M, Decode, Recording, Shot

_SAME_M = 1.5  # as which a radian of bearing counts too


def city_in(path: Path) -> Path | None:
    """The folder itself, or the city that a run holds."""
    return next((each for each in (path, path / RUNS_CITY) if is_city(each)), None)


def read_city(path: Path, heading_offset_deg: float = 0.0) -> Recording:
    """Its shots are its keyframes, which stay where they are.

    The import will add `heading_offset_deg` to every recording, so it is taken off here.
    """
    city = open_city(city_in(path) or path)
    if not city.has_keyframes:
        raise CitynavError(
            f"{path} has no keyframes, so it cannot be extended: import its recordings again,"
            " together with the new ones"
        )
    shots, pictures, taught = [], {}, np.zeros((0, 4))
    if paths := city.paths():
        taught = _where(city, paths.keyframes)
        mount_deg = wrap_deg(paths.keyframes.poses.bearing_deg - paths.keyframes.poses.ahead_deg)
        for index, shot in enumerate(_shots(city, paths.keyframes, "path")):
            body = tuple(paths.poses[index]), tuple(paths.camera_m[index])
            mounted = shot._replace(mount_deg=round(float(mount_deg[index]), 6) % 360)
            shots.append(mounted._replace(odometry=body[0], camera_m=body[1]))
            pictures[shot.name] = paths.keyframes, index
    for number, visit in enumerate((city, *map(open_city, city.visit_folders)), 1):
        keyframes = visit.keyframes()
        is_new = KDTree(taught).query(_where(city, keyframes))[0] > _SAME_M
        for index, shot in enumerate(_shots(city, keyframes, f"visit{number}")):
            if is_new[index]:
                shots.append(shot)
                pictures[shot.name] = keyframes, index

    shots = [
        shot._replace(
            heading_deg=(shot.heading_deg - heading_offset_deg) % 360,
            mount_deg=(shot.mount_deg - heading_offset_deg) % 360,
        )
        for shot in shots
    ]

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, partial(_patch, *pictures[name])) for name in names)

    return Recording(path, shots, decoders, fixed_places=read_places(city.path), is_city=True)


def _where(city: City, keyframes: Keyframes) -> np.ndarray:
    """`[K, 4]`: positions, and the directions of the pictures."""
    poses = keyframes.poses
    xy_m = city.graph.frame.to_xy_m(poses.lat_deg, poses.lng_deg)
    return np.hstack([xy_m, _SAME_M * direction(poses.bearing_deg)])


def _shots(city: City, keyframes: Keyframes, prefix: str) -> Iterator[Shot]:
    for index, (lat_deg, lng_deg, bearing_deg, _, sequence) in enumerate(
        zip(*(each.tolist() for each in keyframes.poses), strict=True)
    ):
        yield Shot(
            f"{prefix}_{index:06d}",
            f"{prefix}_{sequence:06d}",
            float(index),
            lat_deg,
            lng_deg,
            bearing_deg,
            span_deg=span_deg(keyframes.optics(index)),
            error_m=STORED_ERROR_M,
            credit=city.credit,
        )


def _patch(keyframes: Keyframes, index: int, band: Band) -> Patch:
    rgb, optics, tilt = keyframes[index]
    return patch_of(rgb, optics, band, tilt)
