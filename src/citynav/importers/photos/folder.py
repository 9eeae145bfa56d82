"""A folder of photographs, placed by their tags or by a table of poses."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import combinations
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from citynav.city.cameras.looks import look_alike
from citynav.city.cameras.pictures import PictureError
from citynav.city.store import is_city
from citynav.errors import CitynavError
from citynav.importers import source
from citynav.importers.photos import tracks
from citynav.importers.photos.photo import (
    NO_FIELD,
    UNSTITCHED,
    Photo,
    grouped,
    with_cubes,
    with_lenses,
    with_panoramas,
    without_false_tilts,
)
from citynav.importers.photos.poses import TABLES, Poses, read_poses
from citynav.importers.photos.tags import HEIC, Tags, read_tags
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped
from citynav.machine import in_parallel

MAX_FILES = 1_000_000
PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".avif", *HEIC)
_PREVIEWS, _DATA = "thumbnails or previews", "depth maps or masks"
_BY_SUFFIX = {
    UNSTITCHED: r"insp|insv|360|36p",
    _PREVIEWS: r"thm|lrv|lrf",
    "raw files": r"dng|gpr|cr[23w]|nef|nrw|arw|raf|orf|rw2|pef|srw|raw",
    "videos, or clips of Live Photos": r"mov|mp4",
    "backups or sidecars": r".*(original|~|tmp)|orig|bak|backup|old|xmp|aae|json|pp3|dop",
}
_OF_SYSTEMS = re.compile(r"\..*|@eadir|[@#]recycle|\$recycle\.bin|recycler|__macosx|trash")
_BY_WORD = {
    _PREVIEWS: r"thumb(nail)?s?|previews?",
    _DATA: r"depths?([_ -]?maps?)?|masks?|disparity|segmentation|normals|confidence",
}
_EDITED = re.compile(r"edit|copy|backup|resized|small|(^|[/_])e\d{4}")
_BACKUP = r"(originals?|orig|backups?|bak|old)"
_BACKUP_MARK = re.compile(rf"(?<![^/])_?{_BACKUP}[/_-]|[ ._-]+\(?{_BACKUP}\)?(?=\.|$)")
_MOST_AT_ONCE = 16  # more of one time and place are a stuck receiver's, not copies
_SAME_PLACE_M, _RETAGGED_M = 5.0, 50.0


def read_photos(folder: Path, how: Reading) -> Recording:
    """A shot's name is its picture's path in the folder."""
    skipped = Skipped()
    files = _list_files(folder, skipped)
    unwanted, spelled = _by_products(files), {name.lower(): name for name in files}
    poses = None
    if table := next((spelled[name] for name in TABLES if name in spelled), None):
        path = files.pop(table)
        poses = read_poses(path, files, unwanted, how, skipped)
        if poses.is_ordered:  # a list made by hand may name any file
            unwanted = {name: why for name, why in unwanted.items() if name not in poses.rows}
    else:
        _refuse_tables_below(folder, files, unwanted)
    photos = _photos(files, unwanted, skipped)
    photos = [photo._replace(given_field_deg=how.field_of_view) for photo in photos]
    photos = with_panoramas(poses.over(photos, skipped) if poses else photos, skipped)
    if poses and poses.is_ordered:
        photos, shots = _as_listed(photos, poses, how, skipped)
    else:
        photos, shots = _as_tagged(photos, how, skipped)
    if not shots and NO_FIELD in skipped:
        raise CitynavError("; ".join([f"{folder} holds no usable panorama", *skipped.lines()]))
    by_name = {photo.name: photo for photo in photos}

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, by_name[name].decode) for name in names)

    return Recording(folder, shots, decoders, skipped)


def _refuse_tables_below(folder: Path, names: Collection[str], unwanted: Collection[str]) -> None:
    """Their pictures would be placed by the very tags that the tables are there to correct."""
    for table in (PurePosixPath(n) for n in names if n.lower().rpartition("/")[2] in TABLES):
        if any(name.startswith(f"{table.parent}/") and name not in unwanted for name in names):
            raise CitynavError(
                f"{folder / table} is read only at the top of a source: give each folder with such"
                " a table as a source of its own"
            )


def _as_tagged(
    photos: list[Photo], how: Reading, skipped: Skipped
) -> tuple[list[Photo], list[Shot]]:
    flat = [photo.name for photo in photos if photo.optics is None]
    panoramas = sum(p.optics is not None and not p.tags.why_no_place for p in photos)
    if flat and panoramas and not (how.field_of_view and len(flat) > panoramas):
        skipped["flat pictures"] += flat
        photos = [photo for photo in photos if photo.optics is not None]
    for photo in photos:
        if photo.tags.why_no_place:
            skipped[photo.tags.why_no_place].append(photo.name)
    photos = with_lenses([photo for photo in photos if not photo.tags.why_no_place], skipped)
    photos = without_false_tilts(_without_copies(photos, skipped))
    cameras = [tracks.without_void(each, skipped) for each in tracks.by_camera(photos)]
    cameras = [tracks.in_order(each) for each in tracks.on_one_clock(cameras, skipped) if each]
    return photos, [s for rig in tracks.rigs(cameras) for s in tracks.shots_of(rig, how, False)]


def _as_listed(
    photos: list[Photo], poses: Poses, how: Reading, skipped: Skipped
) -> tuple[list[Photo], list[Shot]]:
    photos = with_lenses(photos, skipped)
    if not poses.give("tilt"):
        photos = without_false_tilts(photos)
    if not (cameras := tracks.by_camera(photos)):
        return [], []
    is_timed = any(photo.tags.time_s for photo in photos)
    rigs = tracks.rigs(cameras) if is_timed and poses.give("camera") else [cameras]
    has_headings = poses.give("heading_deg")
    shots = {shot.name: shot for rig in rigs for shot in tracks.shots_of(rig, how, has_headings)}
    if poses.may_hold_altitudes and how.heading == "auto":
        for name, shot in shots.items():
            shots[name] = shot._replace(heading_may_be_altitude=math.isfinite(shot.heading_deg))
    return photos, [shots[photo.name] for photo in photos]


def _photos(files: dict[str, Path], unwanted: dict[str, str], skipped: Skipped) -> list[Photo]:
    names = [name for name in files if name not in unwanted]
    jobs = (partial(_tags_or_reason, files[name]) for name in names)
    found = dict(zip(names, in_parallel(jobs, len(names), "reading tags"), strict=True))
    photos = []
    for name, file in files.items():
        if isinstance(tags := found.get(name) or unwanted[name], Tags):
            photos.append(Photo(name, (file,), tags))
        else:
            skipped[tags].append(name)
    return with_cubes(photos, skipped)


def _tags_or_reason(file: Path) -> Tags | str:
    try:
        return read_tags(file)
    except PictureError as error:
        return str(error)


def _list_files(folder: Path, skipped: Skipped) -> dict[str, Path]:
    """By their paths in the folder, in the order of these."""
    name = partial(source.name_in, folder)

    def unreadable(error: OSError) -> None:
        skipped["folders that cannot be read"].append(name(error.filename))

    files, seen = {}, set()
    for root, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        if (real := Path(root).resolve()) in seen or (root != str(folder) and is_city(real)):
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for file in (Path(root, each) for each in names):
            if file.is_file():
                files[name(file)] = file
            else:
                skipped["not files"].append(name(file))
        if len(files) > MAX_FILES:
            raise CitynavError(f"{folder} holds more than the {MAX_FILES:,} files allowed")
    return {name: files[name] for name in sorted(files, key=source.numbers_in_order)}


def _by_products(names: Collection[str]) -> dict[str, str]:
    """Why each is one. Words such as `mask` count only if other files go without them."""
    certain = {name: why for name in names if (why := _certain_reason(name))}
    worded = {name: why for name in names if name not in certain and (why := _worded_reason(name))}
    others = (name for name in names if name not in certain and name not in worded)
    return certain | worded if any(name.lower().endswith(PICTURES) for name in others) else certain


def _certain_reason(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    if any(map(_OF_SYSTEMS.fullmatch, path.parts)):
        return "hidden files, trash or a file manager's thumbnails"
    for why, ends in _BY_SUFFIX.items():
        if re.fullmatch(ends, path.suffix[1:]):
            return why
    is_picture = not path.suffix or path.suffix in (*PICTURES, *Image.registered_extensions())
    return None if is_picture else "not pictures of a known format"


def _worded_reason(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    for why, word in _BY_WORD.items():
        in_stem = re.search(rf"(^|[\d_. -])({word})$|^({word})[_-]?(\d|img)", path.stem)
        if in_stem or any(re.fullmatch(rf"_?({word})", part) for part in path.parts[:-1]):
            return why
    return None


def _without_copies(photos: list[Photo], skipped: Skipped) -> list[Photo]:
    """Of a picture and its copies, the largest and least edited that is no backup stays."""
    for key in (_moment, _name_before_backup, _second):
        copies: set[str] = set()
        for twins in (each for each in grouped(photos, key) if 1 < len(each) <= _MOST_AT_ONCE):
            preview = cache(Photo.preview)
            for best, other in combinations(sorted(twins, key=_rank), 2):
                are_kept = best.name not in copies and other.name not in copies
                if are_kept and _is_copy(best, other, preview):
                    copies.add(other.name)
                    skipped["copies of other pictures"].append(other.name)
        photos = [photo for photo in photos if photo.name not in copies]
    return photos


def _second(photo: Photo) -> int:
    return 0 if photo.tags.time_is_of_file else int(photo.tags.time_s)


def _moment(photo: Photo) -> tuple:
    return _second(photo), round(photo.tags.lat_deg, 6), round(photo.tags.lng_deg, 6)


def _name_before_backup(photo: Photo) -> str:
    """`a` for `a.jpg`, and for `originals/a.jpg`, `a_orig.jpg` and `a.jpg.bak.jpg` too."""
    return re.sub(r"(\.[a-z]{3,4})+$", "", _BACKUP_MARK.sub("", photo.name.lower()))


def _rank(photo: Photo) -> tuple:
    name, tags = photo.name.lower(), photo.tags
    backups, is_edited = len(_BACKUP_MARK.findall(name)), bool(_EDITED.search(name))
    return backups, tags.cover is None, -math.prod(tags.size), is_edited, len(name)


def _may_be_copy(a: Photo, b: Photo) -> bool:
    """By their names and tags. A rig's other cameras are not, nor is a burst's next picture."""
    is_turned = abs(a.tags.heading_deg - b.tags.heading_deg) > 1
    is_turned |= tracks.side_in(a.name) != tracks.side_in(b.name)
    if len({a.tags.camera, b.tags.camera} - {""}) > 1 or (a.span_deg < 360 and is_turned):
        return False
    paths = [PurePosixPath(each.name) for each in (a, b)]
    short, long = sorted((path.stem.lower().replace("img_e", "img_") for path in paths), key=len)
    is_namesake = bool(re.search(rf"(?<!\d){re.escape(short)}(?!\d)", long))
    if _moment(a) != _moment(b):
        is_near = math.dist(*tracks.places_m([a, b])) < _RETAGGED_M
        return is_namesake and is_near and _second(a) == _second(b) != 0
    is_exported = paths[0].parent != paths[1].parent or a.tags.size != b.tags.size
    return is_namesake or (is_exported and not a.tags.time_is_of_file)


def _is_copy(best: Photo, other: Photo, preview: Callable[[Photo], np.ndarray | None]) -> bool:
    # A backup may have any tags, since it is often made in order to correct them.
    is_backup = _rank(best)[0] < _rank(other)[0]
    is_backup &= _name_before_backup(best) == _name_before_backup(other)
    if not (is_backup or _may_be_copy(best, other)):
        return False
    ours, theirs = preview(best), preview(other)
    # An edit may turn or level a sphere beyond recognition.
    is_edit = not is_backup and best.span_deg == 360 and _EDITED.search(other.name.lower())
    if ours is None or theirs is None or not (is_edit or look_alike(ours, theirs)):
        return False
    if not is_backup and (apart_m := math.dist(*tracks.places_m([best, other]))) > _SAME_PLACE_M:
        raise CitynavError(
            f"{best.name} and {other.name} are copies of one picture, but their tags are"
            f" {apart_m:.0f} m apart: move the outdated copies out of the folder"
        )
    return True
