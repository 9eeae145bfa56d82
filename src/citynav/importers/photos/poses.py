"""The table that says where a folder's pictures were taken.

It is citynav's own `poses.csv`, exiftool's CSV, OpenDroneMap's `geo.txt`, or a trajectory in the
format of TUM or KITTI.
"""

import logging
import math
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import utm
from scipy.spatial.transform import Rotation

from citynav.city.cameras.patches import Tilt
from citynav.city.geodesy import LocalFrame, bearing_deg, wrap_deg
from citynav.city.tables import LATITUDE, LONGITUDE, Column, Layout, Table, read_lines
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError, shortened
from citynav.importers.photos.photo import Photo
from citynav.importers.photos.tags import exif_time_s
from citynav.importers.source import Reading, Skipped, posix_s

TABLES = ("poses.csv", "geo.txt", "poses.txt", "groundtruth.txt")  # the first found is read
MAX_POSE_LINES = 2_000_000
_FURTHEST_M, _FURTHEST_UTM_M = 100_000, 10_000_000
_WIDEST_CITY_DEG, _LEAP_DEG = 0.5, 30.0
_RADIANS = (math.pi / 2, math.pi)  # latitudes and longitudes within these are all in open sea
_LEAST_STEP_DEG = 1e-5
_OTHER_HEADINGS = re.compile(r"(?i)heading|bearing|yaw|azimuth|compass|direction")
_SAME_TIME_S = 0.05
_DAY_S, _SERIAL_DAY_OF_1970 = 86_400, 25_569


def _column(names: str, limit: float | None = None) -> Column:
    return Column(tuple(names.split()), limit, may_be_blank=True)


_FILE = Column(("file", "filename", "image", "image_name", "picture", "photo", "path", "name"))
_LAT, _LNG = (replace(column, may_be_blank=True) for column in (LATITUDE, LONGITUDE))
_EAST, _NORTH = _column("east_m east x_m", _FURTHEST_M), _column("north_m north y_m", _FURTHEST_M)
_X, _Y, _Z = (_column(axis, _FURTHEST_UTM_M) for axis in "xyz")
_HEADING = _column("heading_deg heading bearing bearing_deg GPSImgDirection", 720)
_PITCH, _ROLL = _column("pitch_deg pitch", 90), _column("roll_deg roll", 360)
_FIELD = _column("field_of_view_deg field_of_view fov", 360)
_ERROR = _column("error_m", _FURTHEST_M)
_TIME, _CAMERA = _column("time time_s timestamp datetime"), _column("camera cam")
_OPTIONAL = (_HEADING, _PITCH, _ROLL, _FIELD, _ERROR, _TIME, _CAMERA)
_OWN = Layout((_FILE, _LAT, _LNG), _OPTIONAL, bare_width=4)

_SOURCE = Column(("SourceFile", *_FILE.names))
_GPS_LAT, _GPS_LNG = replace(_LAT, names=("GPSLatitude",)), replace(_LNG, names=("GPSLongitude",))
_LAT_REF, _LNG_REF = _column("GPSLatitudeRef"), _column("GPSLongitudeRef")
_NORTH_REF, _TAKEN = _column("GPSImgDirectionRef"), _column("DateTimeOriginal")
_EXIFTOOL = Layout(
    (_SOURCE, _GPS_LAT, _GPS_LNG), (_LAT_REF, _LNG_REF, _HEADING, _NORTH_REF, _TAKEN)
)

_GEO_ANGLES = [_column(name, 720) for name in ("yaw", "pitch", "roll")]
_GEO = Layout((_FILE, _X, _Y), (_Z, *_GEO_ANGLES, _ERROR), bare_width=100)

_STAMP = Column(("timestamp", "time", "stamp"), 1e20)
_PLACE = [Column((f"t{axis}", axis), _FURTHEST_M) for axis in "xyz"]
_TUM = Layout((_STAMP, *_PLACE, *(Column((f"q{axis}",), 1.01) for axis in "xyzw")), bare_width=8)
_KITTI = Layout([Column((f"number {n + 1}",), _FURTHEST_M) for n in range(12)], bare_width=12)

_METRIC = [Layout((_FILE, *axes), _OPTIONAL) for axes in ((_EAST, _NORTH), (_X, _Y))]
_LAYOUTS = (_OWN, _EXIFTOOL, *_METRIC, _TUM, _KITTI)

Row = dict[Column, Any]
Pose = dict[str, Any]
"""The fields of `Tags` that a row overrides."""


class Poses(NamedTuple):
    path: Path
    rows: dict[str, Pose | None]  # by the picture's name; None if its row has no position
    is_ordered: bool  # the rows are in the order in which the pictures were taken
    may_hold_altitudes: bool  # in the column that is read as headings

    def give(self, field: str) -> bool:
        return any(field in pose for pose in self.rows.values() if pose)

    def over(self, photos: list[Photo], skipped: Skipped) -> list[Photo]:
        """Those that have a row, with its values in place of their tags."""
        found = {photo.name: photo for photo in photos}
        if rowless := [name for name in found if name not in self.rows]:
            skipped[f"pictures with no row in {self.path.name}"] += rowless
        posed = []
        for name in self.rows if self.is_ordered else found:
            if name in found and (pose := self.rows.get(name)):
                field_deg = pose.get("field_deg") or found[name].given_field_deg
                photo = found[name].with_tags(why_no_place="", is_void=False, fix_time_s=0, **pose)
                posed.append(photo._replace(given_field_deg=field_deg))
        return posed


def read_poses(
    path: Path, names: Collection[str], unwanted: Collection[str], how: Reading, skipped: Skipped
) -> Poses:
    """`names` are the folder's files. A row means an `unwanted` one only by its whole path."""
    lines = read_lines(path, MAX_POSE_LINES)
    first = list(islice(lines, 1))
    projection = first[0][1].strip() if first else ""
    pictures = [name for name in names if name not in unwanted]
    if path.name.lower() == "geo.txt" or re.match(r"(?i)epsg:|wgs84 utm|\+proj", projection):
        to_lat_lng = _unprojector(path, projection)
        table = Table(path, lines, [_GEO])
        told = [(row[_FILE], _geo_pose(row, to_lat_lng, f"{path}, line {n}")) for n, row in table]
    elif (table := Table(path, chain(first, lines), _LAYOUTS)).layout is _EXIFTOOL:
        told = [(row[_SOURCE], _exiftool_pose(row)) for _, row in table]
    elif table.layout in (_TUM, _KITTI):
        told = _trajectory(path, table, pictures, how)
    else:
        told = _own_poses(path, table, how)
    rows = _by_picture(path, told, names, pictures, skipped)
    is_bare = table.layout is _OWN and not table.names
    # Survey programs write an altitude as the fourth column. Unlike a heading, it seldom leaps.
    fourth = np.array([pose.get("heading_deg", math.nan) for _, pose in told])
    is_steady = (abs(wrap_deg(np.diff(fourth))) > _LEAP_DEG).sum() < len(fourth) / 4
    return Poses(path, rows, table.layout not in (_GEO, _EXIFTOOL), bool(is_bare and is_steady))


def _by_picture(
    path: Path,
    told: list[tuple[str, Pose]],
    names: Collection[str],
    pictures: list[str],
    skipped: Skipped,
) -> dict[str, Pose | None]:
    spellings = defaultdict(list)
    for name in pictures:
        short, above = posixpath.basename(name), f"{path.absolute().parent.name}/{name}"
        for spelling in {name, short, above, *(posixpath.splitext(n)[0] for n in (name, short))}:
            spellings[_folded(spelling)].append(name)
    poses: dict[str, Pose | None] = {}
    for cell, pose in told:
        file = posixpath.normpath(cell.replace("\\", "/"))
        if posixpath.isabs(file):
            file = os.path.relpath(file, path.parent.absolute())
        found = [file] if file in names else spellings.get(_folded(file), [])
        lat_deg, lng_deg = pose["lat_deg"], pose["lng_deg"]
        if file.startswith("../") or re.match(r"[A-Za-z]:/", file):
            skipped[f"rows of {path.name} whose file is outside its folder"].append(cell)
        elif len(found) != 1:
            fault = "could be one of several" if found else "is missing"
            skipped[f"rows of {path.name} whose file {fault}"].append(cell)
        elif poses.get(found[0]):
            skipped[f"rows of {path.name} that repeat a file"].append(cell)
        else:
            poses[found[0]] = None if math.isnan(lat_deg + lng_deg) else pose
    if lost := [name for name, pose in poses.items() if pose is None]:
        skipped[f"no position in {path.name}"] += lost
    return poses


def _folded(name: str) -> str:
    """macOS stores a file's accents as characters of their own."""
    return unicodedata.normalize("NFC", name).casefold()


def _pose(place: Sequence[float], heading_deg: float | None, error_m: float = 0) -> Pose:
    """Without a heading, the picture's tags supply one."""
    pose = {"lat_deg": float(place[0]), "lng_deg": float(place[1])}
    pose["error_m"] = error_m if error_m > 0 else math.nan
    if heading_deg is not None:
        pose |= {"heading_deg": heading_deg % 360, "heading_is_magnetic": False}
        pose["course_deg"] = math.nan
    return pose


def _own_poses(path: Path, table: Table, how: Reading) -> list[tuple[str, Pose]]:
    used = set(table.places.values())
    unused = [name for at, name in enumerate(table.names) if name and at not in used]
    if _HEADING not in table.places and (angles := list(filter(_OTHER_HEADINGS.search, unused))):
        raise CitynavError(
            f"{path}: the column {angles[0]} may count from any direction and in any unit; call it"
            " heading_deg if it is in degrees clockwise from north, or else convert or remove it"
        )
    if unused:
        logging.getLogger(__name__).warning(f"{path}: no use for {shortened(', '.join(unused))}")
    lines, rows = zip(*table, strict=True)
    places = np.array([[row[column] for column in table.layout.required[1:]] for row in rows])
    if table.layout is _OWN:
        places[~places.any(axis=1)] = np.nan
        _refuse_radians(path, places[~np.isnan(places).any(axis=1)])
    elif _X in table.places and _are_degrees(path, places, how):
        places = places[:, ::-1]
    else:
        places = _on_earth(path, places, how)
    wheres = [f"{path}, line {line}" for line in lines]
    times_s = np.array(list(map(_time_s, (row.get(_TIME) for row in rows), wheres)))
    times_s = _in_seconds(times_s, ~np.isnan(places.sum(axis=1)))
    told = []
    for where, row, place, time_s in zip(wheres, rows, places, times_s.tolist(), strict=True):
        pose = _pose(place, row.get(_HEADING), row.get(_ERROR, 0)) | {"time_s": time_s}
        if (field_deg := row.get(_FIELD, math.nan)) < 10:
            raise CitynavError(f"{where}: field_of_view_deg is {field_deg:g}, not from 10 to 360")
        if not math.isnan(field_deg):
            pose["field_deg"] = field_deg
        if _PITCH in row or _ROLL in row:
            pose["tilt"] = Tilt(*np.nan_to_num([row.get(_PITCH, 0), row.get(_ROLL, 0)]).tolist())
        if row.get(_CAMERA):
            pose["camera"] = _folded(row[_CAMERA])
        told.append((row[_FILE], pose))
    return told


def _refuse_radians(path: Path, places: np.ndarray) -> None:
    steps = abs(np.diff(places, axis=0)).max(axis=1)
    if steps.any() and (abs(places) <= _RADIANS).all() and np.median(steps) < _LEAST_STEP_DEG:
        raise CitynavError(f"{path}: lat and lng look like radians; convert them to degrees")


def _are_degrees(path: Path, xy: np.ndarray, how: Reading) -> bool:
    """A GIS calls longitude and latitude X and Y. As metres, they would span less than a step."""
    xy = xy[~np.isnan(xy).any(axis=1)]
    if not len(xy) or not 0 < np.ptp(xy, axis=0).max() < _WIDEST_CITY_DEG:
        return False
    is_near_origin = how.origin is None or math.dist(xy[0, ::-1], how.origin) < 1
    if is_near_origin and (abs(xy) <= (180, 90)).all() and (abs(xy) > _RADIANS[::-1]).any():
        return True
    raise CitynavError(
        f"{path}: x and y change as little as degrees do; call them lat and lng if they are"
        " degrees, or east_m and north_m if they are metres, and convert kilometres or radians"
    )


def _on_earth(path: Path, xy_m: np.ndarray, how: Reading) -> np.ndarray:
    """Latitude and longitude `[N, 2]` of metres east and north of `--origin`."""
    if (abs(xy_m) > _FURTHEST_M).any():
        raise CitynavError(
            f"{path}: x and y are over {_FURTHEST_M / 1000:.0f} km from zero; if they are UTM, list"
            " them in a geo.txt, whose first line names the zone"
        )
    if how.origin is None:
        raise CitynavError(f"{path} is in metres: give --origin LAT,LNG, where they are zero")
    return np.stack(LocalFrame(*how.origin).to_lat_lng(xy_m), axis=1)


def _time_s(cell: str | None, where: str) -> float:
    """From ISO 8601, a time of day, seconds, or milli-, micro- or nanoseconds since 1970."""
    if not cell:
        return math.nan
    if re.fullmatch(r"-?\d{1,20}([.,]\d*)?([eE][-+]?\d{1,2})?", cell):
        return _stamp_s(float(cell.replace(",", ".")))
    iso = re.sub(r"^(\d{4})[:/.](\d\d)[:/.]", r"\1-\2-", cell)
    try:
        moment = parse_iso_time(f"1970-01-01 {iso}" if iso[2:3] == ":" else iso)
    except ValueError as error:
        raise CitynavError(
            f"{where}: time is {shortened(repr(cell))}, neither seconds nor ISO 8601, such as"
            " 2024-05-06 14:30:00"
        ) from error
    return posix_s(moment)


def _stamp_s(stamp: float) -> float:
    while stamp > 1e11:
        stamp /= 1000
    return stamp


def _in_seconds(times: np.ndarray, is_placed: np.ndarray) -> np.ndarray:
    """All 0 if a placed row has none. Spreadsheets count days, of which a step is under 0.001."""
    if np.isnan(told := np.unique(times[is_placed])).any():
        return np.zeros_like(times)
    are_days = len(told) > 1 and told[0] > _SERIAL_DAY_OF_1970 and told[-1] < 80_000
    if are_days and np.median(np.diff(told)) <= 1e-3:
        return (times - _SERIAL_DAY_OF_1970) * _DAY_S
    return times


def _exiftool_pose(row: Row) -> Pose:
    """Its coordinates have no signs if only EXIF's own tags were asked for."""
    lat_deg, lng_deg = (
        -abs(row[column]) if row.get(side, "").upper().startswith(column.sides[1]) else row[column]
        for column, side in ((_GPS_LAT, _LAT_REF), (_GPS_LNG, _LNG_REF))
    )
    pose = _pose((lat_deg if lat_deg or lng_deg else math.nan, lng_deg), row.get(_HEADING))
    if _HEADING in row:
        pose["heading_is_magnetic"] = row.get(_NORTH_REF, "").upper().startswith("M")
    if time_s := exif_time_s(row.get(_TAKEN)):
        pose |= {"time_s": time_s, "time_is_of_file": False}
    return pose


def _unprojector(path: Path, projection: str) -> Callable[[float, float], tuple[float, float]]:
    """From x and y to latitude and longitude. WGS 84, ETRS89 and NAD83 differ by a metre or two."""
    told = " ".join(projection.lower().strip("#,;'\" \t").split())
    terms = dict(term.partition("=")[::2] for term in told.split())
    is_wgs84 = re.search("wgs84|grs80|nad83", told) and terms.get("+units", "m") == "m"
    if told in ("epsg:4326", "epsg:4258", "epsg:4269") or (is_wgs84 and "+proj=longlat" in told):
        return lambda x, y: (y, x)
    zone = re.fullmatch(r"epsg:(?:32[67]|258(?=2[89]|3[0-8])|269(?=[01]|2[0-3]))(\d\d)", told)
    zone = zone or re.fullmatch(r"wgs84 utm (\d\d?) ?[ns]", told)
    if is_wgs84 and terms.get("+proj") == "utm":
        zone = re.fullmatch(r"(\d\d?)", terms.get("+zone", ""))
    if not zone or not 1 <= int(zone[1]) <= 60:
        raise CitynavError(
            f"{path}: the first line is {shortened(repr(projection))}, and must be EPSG:4326 or a"
            " UTM zone, such as WGS84 UTM 32N, EPSG:32632 or +proj=utm +zone=32 +datum=WGS84"
        )
    is_south = "+south" in terms or re.fullmatch(r"epsg:327..|wgs84 utm .*s", told)
    return lambda x, y: utm.to_latlon(x, y, int(zone[1]), northern=not is_south)


def _geo_pose(row: Row, to_lat_lng: Callable, where: str) -> Pose:
    """Angles that are not known are written as three zeros."""
    x, y = row[_X], row[_Y]
    try:
        lat_deg, lng_deg = (math.nan,) * 2 if math.isnan(x + y) or x == y == 0 else to_lat_lng(x, y)
        if abs(lat_deg) > 90 or abs(lng_deg) > 180:
            raise ValueError("x must be the longitude, and y the latitude")
    except ValueError as error:
        raise CitynavError(f"{where}: {x} {y} is outside the projection: {error}") from error
    angles_deg = np.array([row[column] for column in _GEO_ANGLES])
    is_aimed = np.isfinite(angles_deg).all() and angles_deg.any()
    return _pose((lat_deg, lng_deg), row[_GEO_ANGLES[0]] if is_aimed else None, row[_ERROR])


def _trajectory(
    path: Path, table: Table, pictures: list[str], how: Reading
) -> list[tuple[str, Pose]]:
    lines, rows = zip(*table, strict=True)
    if not table.names and len(re.findall(r"[^\s,;|#%/]+", table.title)) == len(table.places):
        raise CitynavError(
            f"{path}: {shortened(repr(table.title))} may be a header with unknown names; TUM's are"
            " timestamp tx ty tz qx qy qz qw, in any order, and KITTI's 12 numbers have none"
        )
    numbers = np.array([list(row.values()) for row in rows])
    if table.layout is _TUM:
        times_s, places_m = np.array(list(map(_stamp_s, numbers[:, 0]))), numbers[:, 1:4]
        errors = abs(np.linalg.norm(numbers[:, 4:], axis=1) - 1)
    else:
        axes, places_m = np.split(numbers.reshape(-1, 3, 4), [3], axis=2)
        times_s, places_m = np.zeros(len(rows)), places_m[..., 0]
        errors = abs(axes @ axes.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2))
    if errors.max() > 0.05:
        raise CitynavError(
            f"{path}, line {lines[errors.argmax()]}: {numbers.shape[1]} numbers are read as a pose"
            " of TUM or KITTI, but these hold no rotation; for other columns, add a header"
        )
    if table.layout is _TUM:
        axes = Rotation.from_quat(numbers[:, 4:]).as_matrix()
    xy_m, headings_deg, tilts = _on_the_ground(path, places_m, axes)
    places = _on_earth(path, xy_m, how)
    return [
        (name, _pose(places[at], headings_deg[at]) | {"time_s": times_s[at]} | tilts[at])
        for name, at in _matched(path, pictures, times_s)
    ]


def _on_the_ground(
    path: Path, places_m: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, list[float], list[Pose]]:
    """East and north `[N, 2]`, headings and tilts, of places `[N, 3]` and rotations `[N, 3, 3]`.

    The formats leave the axes open. A camera has z forward and y down, and turns about y. A robot
    has x forward and z up, and turns about z. If it hardly turns, the way that it travels tells.
    """
    steadiness = np.linalg.norm(axes.mean(axis=0), axis=0)
    travel_m = np.einsum("nij,ni->j", axes[:-1], np.diff(places_m, axis=0))
    is_camera = abs(travel_m[2]) > np.hypot(*travel_m[:2])
    if abs(steadiness[1] - steadiness[2]) > 0.05:
        is_camera = steadiness[1] > steadiness[2]
    forward, top = (axes[..., 2], -axes[..., 1]) if is_camera else (axes[..., 0], axes[..., 2])
    up = top.mean(axis=0) / max(np.linalg.norm(top.mean(axis=0)), 1e-9)
    is_z_up = up[2] > 0.7
    if not is_z_up and is_camera and travel_m[2] < -np.hypot(*travel_m[:2]):
        raise CitynavError(
            f"{path}: the camera travels towards its -z, so it either faces backward or has y up,"
            " as in ARKit; list its poses under the header file,east_m,north_m,heading_deg"
        )
    if is_z_up:
        up = np.array([0.0, 0.0, 1.0])
    north = np.cross(up, np.eye(3)[int(abs(up[0]) > 0.7)])
    north /= max(np.linalg.norm(north), 1e-9)
    ground = np.stack([np.cross(north, up), north], axis=1)
    pitches_deg = np.degrees(np.arcsin((forward @ up).clip(-1, 1)))
    rolls_deg = np.degrees(np.arctan2(np.cross(top, forward) @ up, top @ up))
    # Only a frame with z up is known to be level, and only a camera's tilt is its picture's.
    tilts = [
        {"tilt": Tilt(*angles)} if is_z_up and is_camera else {}
        for angles in zip(pitches_deg.tolist(), rolls_deg.tolist(), strict=True)
    ]
    return places_m @ ground, bearing_deg(forward @ ground).tolist(), tilts


def _matched(path: Path, pictures: list[str], times_s: np.ndarray) -> list[tuple[str, int]]:
    """Pictures and their rows: by the time in each name, or else one row each in name order."""
    # A short whole number counts frames, and is a timestamp only where those do too.
    stamp = re.compile(r"(\d+\.\d+|\d{9,})$" if (times_s % 1).any() else r"\d+(\.\d+)?$")
    found = {name: stamp.search(posixpath.splitext(name)[0]) for name in pictures}
    order, matched = np.argsort(times_s), []
    ordered_s = times_s[order]
    for name, time_s in ((name, _stamp_s(float(told[0]))) for name, told in found.items() if told):
        first = max(int(np.searchsorted(ordered_s, time_s)) - 1, 0)
        gaps_s = abs(ordered_s[first : first + 2] - time_s)
        if times_s.any() and gaps_s.min() <= _SAME_TIME_S:
            matched.append((name, int(order[first + gaps_s.argmin()])))
    folders = defaultdict(list)
    for name in pictures:
        folders[posixpath.dirname(name)].append(name)
    # KITTI's poses are those of its first camera.
    whole = next((each for each in (pictures, *folders.values()) if len(each) == len(times_s)), [])
    if whole and len(matched) < len(whole) and not (times_s % 1).any():
        matched = []  # frames that are counted from 0 in one place and from 1 in the other
    if not (matched or whole):
        raise CitynavError(
            f"{path} has {len(times_s):,} poses for {len(pictures):,} pictures: give one pose for"
            " each picture, or in TUM's format name the pictures by their timestamps"
        )
    return matched or [(name, at) for at, name in enumerate(whole)]
