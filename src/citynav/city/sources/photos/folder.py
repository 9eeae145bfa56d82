"""A folder of geotagged panoramas."""

import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageOps

from citynav.city.cameras.patches import Patch, patch_of
from citynav.city.cameras.pictures import Cover, PictureError, open_picture
from citynav.city.parallel import in_parallel
from citynav.city.sources.photos.poses import read_posed
from citynav.city.sources.photos.tags import Tags, read_tags
from citynav.city.sources.recording import Decode, Recording, Shot
from citynav.city.sources.source import Reading, Skipped
from citynav.city.store import is_city
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError

MAX_FILES = 1_000_000


def read_photos(folder: Path, how: Reading) -> Recording:
    """A node's id is its picture's path in the folder."""
    if (folder / "poses.csv").is_file():
        return read_posed(folder, how)
    skipped = Skipped()
    files = _files(folder, skipped)
    tagged: dict[str, Tags] = {}
    jobs = (partial(_tags_or_reason, file) for file in files.values())
    for name, tags in zip(files, in_parallel(jobs, len(files), "reading tags"), strict=True):
        if isinstance(tags, Tags):
            tagged[name] = tags
        else:
            skipped[tags].append(name)

    def decoders(names: Collection[str]) -> Iterator[tuple[str, Decode]]:
        return ((name, partial(_decode, files[name], tagged[name].cover)) for name in names)

    return Recording(folder, list(_shots(tagged, how)), decoders, skipped)


def _decode(file: Path, cover: Cover, band: Band) -> Patch:
    with open_picture(file) as picture:
        picture.draft("RGB", cover.size_px(band))
        return patch_of(np.asarray(ImageOps.exif_transpose(picture).convert("RGB")), cover, band)


def _files(folder: Path, skipped: Skipped) -> dict[str, Path]:
    def name(path: str | Path) -> str:
        return os.fsencode(os.path.relpath(path, folder)).decode(errors="backslashreplace")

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
    return {name: files[name] for name in sorted(files, key=_numbers_in_order)}


def _numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(24), name)


def _tags_or_reason(file: Path) -> Tags | str:
    try:
        return read_tags(file)
    except PictureError as error:
        return str(error)


def _shots(tagged: dict[str, Tags], how: Reading) -> Iterator[Shot]:
    """A camera in another folder counts as another, unless each picture has a folder to itself."""
    in_folder = Counter(Path(name).parent for name in tagged)
    cameras: dict[str, list[str]] = defaultdict(list)
    for name, tags in tagged.items():
        folder = Path(name).parent
        cameras[f"{folder if in_folder[folder] > 1 else ''} {tags.camera}"].append(name)
    for camera, names in cameras.items():
        compassless = len(names) > 1 and _is_compassless(names, [tagged[n] for n in names], how)
        for name in names:
            tags = tagged[name]
            heading_deg = math.nan if compassless else tags.heading_deg
            yield Shot(name, camera, tags.time_s, tags.lat_deg, tags.lng_deg, heading_deg)


def _is_compassless(names: list[str], tags: list[Tags], how: Reading) -> bool:
    """Whether one camera's headings are placeholders. Warns of whatever else is doubtful."""
    warn = logging.getLogger(__name__).warning
    these = f"{names[0]} and the {len(names) - 1:,} beside it"
    if not any(each.time_s for each in tags):
        warn(f"{these} have no times: they are linked in the order of their names")
    if how.heading != "auto" or any(each.heading_deg != 0 for each in tags):
        return False
    if all(each.heading_is_xmp_zero for each in tags):
        warn(
            f"{these} all claim to face north, so the direction of travel is used; if they do,"
            " give --heading recorded"
        )
        return True
    warn(f"{these} all claim to face north; if they do not, give --heading travel")
    return False
