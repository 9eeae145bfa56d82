"""A `poses.csv`, which says where a folder's pictures were taken."""

import logging
import math
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import timezone
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from citynav.city.cameras.patches import Tilt
from citynav.city.geodesy import LocalFrame
from citynav.city.table_columns import NUMBER
from citynav.city.table_rows import Row
from citynav.city.tables import LATITUDE, LONGITUDE, Column, read_rows
from citynav.compat import parse_iso_time
from citynav.errors import CitynavError
from citynav.importers.photos.tags import Tags
from citynav.importers.source import Reading, Skipped

POSES = "poses.csv"
MAX_POSE_LINES = 2_000_000
_FURTHEST_M = 100_000
_COLUMNS = {
    "file": Column(("file", "filename", "image", "imagename", "picture", "photo", "path", "name")),
    "lat": LATITUDE,
    "lng": LONGITUDE,
    "heading_deg": Column(("heading_deg", "headingdeg", "heading", "bearing", "bearingdeg"), 720),
    "east_m": Column(("east_m", "eastm", "east", "x", "xm"), _FURTHEST_M),
    "north_m": Column(("north_m", "northm", "north", "y", "ym"), _FURTHEST_M),
    "pitch_deg": Column(("pitch_deg", "pitchdeg", "pitch"), 90),
    "roll_deg": Column(("roll_deg", "rolldeg", "roll"), 360),
    "field_deg": Column(("field_of_view_deg", "fieldofviewdeg", "fieldofview", "fov"), 360),
    "error_m": Column(("error_m", "errorm"), _FURTHEST_M),
    "time": Column(("time", "times", "timestamp", "datetime")),
    "camera": Column(("camera", "cam")),
}
_BLANKS = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_UNIT = re.compile(r"[(\[](deg|degrees|°|m|metres|meters|s|seconds|utc)[)\]]")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")
_DAY_S, _SERIAL_DAY_OF_1970 = 86_400, 25_569


class Pose(NamedTuple):
    """One row. What it leaves empty is NaN, and what the table has no column for is None."""

    lat_deg: float
    lng_deg: float
    time_s: float
    heading_deg: float | None
    tilt: Tilt | None
    field_deg: float | None  # None also if empty
    error_m: float
    camera: str

    def over(self, tags: Tags) -> Tags:
        if self.heading_deg is not None:
            tags = tags._replace(heading_deg=self.heading_deg, course_deg=math.nan)
            tags = tags._replace(heading_is_xmp_zero=False, heading_is_magnetic=False)
        return tags._replace(
            lat_deg=self.lat_deg,
            lng_deg=self.lng_deg,
            why_no_place="",
            error_m=self.error_m,
            time_s=self.time_s,
            camera=self.camera or tags.camera,
            tilt=self.tilt or tags.tilt,
        )


def read_poses(
    path: Path, names: Collection[str], how: Reading, skipped: Skipped
) -> dict[str, Pose | None]:
    """By which of `names` each row means, in the rows' order. None for one that was skipped."""
    spellings = defaultdict(list)
    for name in names:
        short = posixpath.basename(name)
        for spelling in {name, short, *(posixpath.splitext(each)[0] for each in (name, short))}:
            spellings[_folded(spelling)].append(name)
    poses: dict[str, Pose | None] = {}
    for where, row in _named_rows(path, how):
        told = posixpath.normpath(row["file"].replace("\\", "/"))
        if posixpath.isabs(told):
            told = os.path.relpath(told, path.parent.absolute())
        found = [told] if told in names else spellings.get(_folded(told), [])
        if told.startswith("../") or re.match(r"[A-Za-z]:/", told):
            skipped[f"rows of {POSES} whose file is outside its folder"].append(row["file"])
        elif len(found) != 1:
            fault = "could be one of several" if found else "is missing"
            skipped[f"rows of {POSES} whose file {fault}"].append(row["file"])
        elif poses.get(found[0]):
            skipped[f"rows of {POSES} that repeat a file"].append(row["file"])
        else:
            poses[found[0]] = _pose(row, how, where)
    if lost := [name for name, pose in poses.items() if pose is None]:
        skipped[f"no position in {POSES}"] += lost
    return _in_seconds(poses)


def _folded(name: str) -> str:
    """macOS stores a file's accents as characters of their own."""
    return unicodedata.normalize("NFC", name).casefold()


def _in_seconds(poses: dict[str, Pose | None]) -> dict[str, Pose | None]:
    """Spreadsheets count days. As seconds, those would be a thousand pictures in each."""
    times = np.unique([pose.time_s for pose in poses.values() if pose])
    are_days = len(times) > 1 and times[0] > _SERIAL_DAY_OF_1970 and times[-1] < 80_000
    if not are_days or np.median(np.diff(times)) > 1e-3:
        return poses
    return {
        name: pose and pose._replace(time_s=(pose.time_s - _SERIAL_DAY_OF_1970) * _DAY_S)
        for name, pose in poses.items()
    }


def _is_comment(row: Row) -> bool:
    """A path may begin with the other marks of a comment."""
    if not row.is_marked or _keys(row.cells):
        return False
    return row.cells[0].startswith("#") or not any(map(NUMBER.fullmatch, row.cells))


def _named_rows(path: Path, how: Reading) -> Iterator[tuple[str, dict[str, Any]]]:
    read = [row for row in read_rows(path, 3, MAX_POSE_LINES) if not _is_comment(row)]
    rows = [(row.line, row.cells[row.cells[0] == "#" :]) for row in read]
    widths = {row.line: row.width for row in read}
    start = next((i for i, (_, cells) in enumerate(rows) if _keys(cells)), -1)
    keys = _keys(rows[start][1]) if start >= 0 else ["file", "lat", "lng", "heading_deg"]
    if not {"lat", "lng"} <= set(keys):
        if not {"east_m", "north_m"} <= set(keys):
            raise CitynavError(f"{path} needs the columns lat and lng, or east_m and north_m")
        if how.origin is None:
            raise CitynavError(f"{path} is in metres: give --origin LAT,LNG, where they are zero")
    if "file" not in keys:
        raise CitynavError(f"{path} needs the column file")
    if start >= 0 and "" in keys:
        unused = [cell for cell, key in zip(rows[start][1], keys, strict=True) if cell and not key]
        if unused:
            logging.getLogger(__name__).warning(f"{path}: no use for {', '.join(unused)}")
    rows = [(line, cells) for line, cells in rows[start + 1 :] if not _keys(cells)]
    if not rows:
        raise CitynavError(f"{path} has no rows of file, lat, lng, heading_deg")
    full_width = max(len(cells) for _, cells in rows)
    for line, cells in rows:
        where = f"{path}, line {line}"
        if widths[line] < full_width <= len(keys) and len(cells) > 1:
            raise CitynavError(
                f"{where}: {widths[line]} values where other rows have {full_width};"
                " leave an empty cell for the one that is missing"
            )
        if len(cells) > len(keys):
            raise CitynavError(f"{where}: {len(cells)} values where {len(keys)} are expected")
        row: dict[str, Any] = {}
        for key, cell in zip(keys, cells + [""] * (len(keys) - len(cells)), strict=True):
            if key and key != "file" and cell.casefold() in _BLANKS:
                row[key] = math.nan if _COLUMNS[key].limit else ""
            elif key:
                row[key] = _COLUMNS[key].value(cell, where)
        yield where, row


def _keys(cells: list[str]) -> list[str]:
    """A header's columns, with "" for unknown and repeated ones. Empty if this is no header."""
    if any(map(_PLAIN_NUMBER.fullmatch, cells)):
        return []
    keys: list[str] = []
    found = set[str]()
    for cell in cells:
        word = re.sub(r"[\W_]", "", _UNIT.sub("", cell.casefold()))
        keys.append(
            next((k for k, c in _COLUMNS.items() if word in c.names and k not in found), "")
        )
        found.add(keys[-1])
    return keys if sum(map(bool, keys)) >= 2 else []


def _pose(row: dict[str, Any], how: Reading, where: str) -> Pose | None:
    if "lat" in row and "lng" in row:
        lat_deg, lng_deg = row["lat"], row["lng"]
    else:
        frame = LocalFrame(*how.origin or ())
        lat_deg, lng_deg = map(float, frame.to_lat_lng(np.array([row["east_m"], row["north_m"]])))
    if math.isnan(lat_deg + lng_deg) or row.get("lat") == row.get("lng") == 0:
        return None
    field_deg = row.get("field_deg", math.nan)
    if field_deg < 10:
        raise CitynavError(f"{where}: field_of_view_deg is {field_deg:g}, not from 10 to 360")
    angles_deg = np.nan_to_num([row.get("pitch_deg", 0.0), row.get("roll_deg", 0.0)]).tolist()
    return Pose(
        lat_deg,
        lng_deg,
        _time_s(row["time"], where) if row.get("time") else math.nan,
        row["heading_deg"] % 360 if "heading_deg" in row else None,
        Tilt(*angles_deg) if "pitch_deg" in row or "roll_deg" in row else None,
        None if math.isnan(field_deg) else field_deg,
        row["error_m"] if row.get("error_m", 0) > 0 else math.nan,
        _folded(row.get("camera", "")),
    )


def _time_s(cell: str, where: str) -> float:
    """From ISO 8601, a time of day, seconds, or milli-, micro- or nanoseconds since 1970."""
    if re.fullmatch(r"-?\d{1,20}([.,]\d*)?([eE][-+]?\d{1,2})?", cell):
        time_s = float(cell.replace(",", "."))
        while time_s > 1e11:
            time_s /= 1000
        return time_s
    iso = re.sub(r"^(\d{4})[:/](\d\d)[:/]", r"\1-\2-", cell)
    try:
        moment = parse_iso_time(f"1970-01-01 {iso}" if iso[2:3] == ":" else iso)
    except ValueError as error:
        raise CitynavError(f"{where}: time is {cell!r}, neither seconds nor ISO 8601") from error
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
