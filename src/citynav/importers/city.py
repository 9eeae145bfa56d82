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

_SAME_M = 1.5  # between two keyframes that are one; a radian of bearing counts as much


def city_in(path: Path) -> Path | None:
    """The folder itself, or the city that a run holds."""
    return next((each for each in (path, path / RUNS_CITY) if is_city(each)), None)


def open_extendable(path: Path) -> City:
    city = open_city(city_in(path) or path)
    if not city.has_keyframes:
        raise CitynavError(
            f"{path} has no keyframes, so it cannot be extended: import its recordings again,"
            " together with the new ones"
        )
    return city


def read_city(path: Path, heading_offset_deg: float = 0.0) -> Recording:
    """A recording whose shots are the city's keyframes, which stay where they are."""
    city = open_extendable(path)
    shots, pictures, taught = [], {}, np.zeros((0, 4))

    def add(keyframes: Keyframes, index: int, prefix: str, mount_deg: float = 0.0) -> None:
        lat_deg, lng_deg, bearing_deg, _, sequence = (c[index].item() for c in keyframes.poses)
        name, track = f"{prefix}_{index:06d}", f"{prefix}_{sequence:06d}"
        # The import will add the offset to every recording, so it is taken off here.
        heading_deg, mount_deg = ((d - heading_offset_deg) % 360 for d in (bearing_deg, mount_deg))
        placed = name, track, float(index), lat_deg, lng_deg, heading_deg
        span = span_deg(keyframes.optics(index))
        shots.append(Shot(*placed, "", mount_deg, span, STORED_ERROR_M, city.credit))
        pictures[name] = keyframes, index

    if paths := city.paths():
        taught, poses = _where(city, paths.keyframes), paths.keyframes.poses
        for index, mount_deg in enumerate(wrap_deg(poses.bearing_deg - poses.ahead_deg).tolist()):
            add(paths.keyframes, index, "path", round(mount_deg, 6))
            odometry, camera_m = tuple(paths.poses[index]), tuple(paths.camera_m[index])
            shots[-1] = shots[-1]._replace(odometry=odometry, camera_m=camera_m)
    for number, visit in enumerate((city, *map(open_city, city.visit_folders)), 1):
        keyframes = visit.keyframes()
        is_new = KDTree(taught).query(_where(city, keyframes))[0] > _SAME_M
        for index in np.flatnonzero(is_new).tolist():
            add(keyframes, index, f"visit{number}")

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, partial(_patch, *pictures[name])) for name in names)

    return Recording(path, shots, decoders, fixed_places=read_places(city.path), is_city=True)


def _where(city: City, keyframes: Keyframes) -> np.ndarray:
    """The keyframes' positions and viewing directions, `[K, 4]`."""
    poses = keyframes.poses
    xy_m = city.graph.frame.to_xy_m(poses.lat_deg, poses.lng_deg)
    return np.hstack([xy_m, _SAME_M * direction(poses.bearing_deg)])


def _patch(keyframes: Keyframes, index: int, band: Band) -> Patch:
    rgb, optics, tilt = keyframes[index]
    return patch_of(rgb, optics, band, tilt)
