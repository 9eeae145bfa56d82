"""A folder of photographs, placed by their tags or by a `poses.csv`."""

import logging
import math
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from citynav.city.cameras.pictures import PictureError
from citynav.city.parallel import in_parallel
from citynav.errors import CitynavError
from citynav.importers.photos import clocks, projections, tracks
from citynav.importers.photos.copies import without_copies
from citynav.importers.photos.faces import with_cubes
from citynav.importers.photos.files import by_products, list_files
from citynav.importers.photos.photo import Photo
from citynav.importers.photos.poses import POSES, Pose, read_poses
from citynav.importers.photos.tags import Tags, read_tags
from citynav.importers.source import Decode, Reading, Recording, Shot, Skipped

Found = tuple[list[Photo], list[Shot]]


def read_photos(folder: Path, how: Reading) -> Recording:
    """A shot's name is its picture's path in the folder."""
    skipped = Skipped()
    files = list_files(folder, skipped)
    if table := next((name for name in files if name.lower() == POSES), None):
        poses = read_poses(files.pop(table), files, how, skipped)
        photos, shots = _posed(files, poses, how, skipped)
    else:
        if below := [name for name in files if name.lower().endswith(f"/{POSES}")]:
            logging.getLogger(__name__).warning(
                f"{folder / below[0]} is not read: give each folder with a {POSES} as a source"
            )
        photos, shots = _tagged(files, how, skipped)
    if not shots and projections.NO_FIELD in skipped:
        raise CitynavError("; ".join([f"{folder} holds no usable panorama", *skipped.lines()]))
    by_name = {photo.name: photo for photo in photos}

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, by_name[name].decode) for name in names)

    return Recording(folder, shots, decoders, skipped)


def _tagged(files: dict[str, Path], how: Reading, skipped: Skipped) -> Found:
    photos = _photos(files, (), skipped)
    fields_deg = dict.fromkeys(files, how.field_of_view)
    photos = projections.with_panoramas(photos, fields_deg, skipped)
    flat = [photo.name for photo in photos if photo.optics is None]
    panoramas = sum(p.optics is not None and not p.tags.why_no_place for p in photos)
    if flat and panoramas and not (how.field_of_view and len(flat) > panoramas):
        skipped["flat pictures"] += flat
        photos = [photo for photo in photos if photo.optics is not None]
    for photo in photos:
        if photo.tags.why_no_place:
            skipped[photo.tags.why_no_place].append(photo.name)
    photos = [photo for photo in photos if not photo.tags.why_no_place]
    photos = without_copies(projections.with_lenses(photos, fields_deg, skipped), skipped)
    photos = projections.without_false_tilts(photos)
    cameras = [clocks.without_void(each, skipped) for each in tracks.by_camera(photos)]
    cameras = clocks.on_one_clock(cameras, skipped)
    cameras = [tracks.with_needed_courses(clocks.in_order(each)) for each in cameras if each]
    return photos, [shot for rig in tracks.rigs(cameras) for shot in tracks.shots_of(rig, how)]


def _posed(
    files: dict[str, Path], rows: dict[str, Pose | None], how: Reading, skipped: Skipped
) -> Found:
    found = {photo.name: photo for photo in _photos(files, rows, skipped)}
    if rowless := [name for name in found if name not in rows]:
        skipped[f"pictures with no row in {POSES}"] += rowless
    poses = {name: pose for name, pose in rows.items() if pose and name in found}
    photos = [
        found[name]._replace(tags=pose.over(found[name].tags)) for name, pose in poses.items()
    ]
    is_timed = not any(math.isnan(pose.time_s) for pose in poses.values())
    photos = [each if is_timed else each.with_tags(time_s=0.0) for each in photos]
    fields_deg = {name: pose.field_deg or how.field_of_view for name, pose in poses.items()}
    photos = projections.with_panoramas(photos, fields_deg, skipped)
    photos = projections.with_lenses(photos, fields_deg, skipped)
    if all(pose.tilt is None for pose in poses.values()):
        photos = projections.without_false_tilts(photos)
    if not photos:
        return [], []
    cameras = [tracks.with_needed_courses(each) for each in tracks.by_camera(photos)]
    has_cameras = any(pose.camera for pose in poses.values())
    rigs = tracks.rigs(cameras) if is_timed and has_cameras else [cameras]
    has_headings = any(pose.heading_deg is not None for pose in poses.values())
    shots = {s.name: s for rig in rigs for s in tracks.shots_of(rig, how, has_headings)}
    return photos, [shots[photo.name] for photo in photos]


def _photos(files: dict[str, Path], listed: Collection[str], skipped: Skipped) -> list[Photo]:
    """A file that is `listed` is taken for a photograph whatever its name."""
    unwanted = {name: why for name, why in by_products(files).items() if name not in listed}
    for name, why in unwanted.items():
        skipped[why].append(name)
    names, photos = [name for name in files if name not in unwanted], []
    jobs = (partial(_tags_or_reason, files[name]) for name in names)
    for name, tags in zip(names, in_parallel(jobs, len(names), "reading tags"), strict=True):
        if isinstance(tags, Tags):
            photos.append(Photo(name, (files[name],), tags))
        else:
            skipped[tags].append(name)
    return with_cubes(photos, skipped)


def _tags_or_reason(file: Path) -> Tags | str:
    try:
        return read_tags(file)
    except PictureError as error:
        return str(error)
