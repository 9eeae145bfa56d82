"""A city's folder: reading it, and writing it whole or not at all."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel, Field, ValidationError

from citynav.city import integrity
from citynav.city.graph import StreetGraph
from citynav.city.integrity import check_file, checksum, mapped_bytes, stored_archive
from citynav.city.keyframes import JPEGS, TABLE, Keyframes
from citynav.city.paths.store import PATHS, POINTS, TaughtPaths
from citynav.city.places import read_places
from citynav.city.projection import PAPER_VIEW, Projector, ViewSettings, nearest_bin, views_seen
from citynav.city.render.scene import Scene
from citynav.city.view_sizes import Band
from citynav.errors import CitynavError
from citynav.files import check_format, reading_stored, require_unused, stored_json

FORMAT_VERSION = 3
SEEN_BINS = 128
VISITS, MAX_VISITS = "visits", 16
RUNS_CITY = "city"  # the folder in which a run may hold its own copy
_MANIFEST, _GRAPH, _PANORAMAS, _SCENE = "city.json", "graph.npz", "panoramas.npy", "scene.npz"
_STREET_NAMES, _SEEN = "street_names.json", "seen.npy"


class Origin(NamedTuple):
    """The credit that an import's source is owed, and what the import skipped."""

    credit: str = ""
    skipped: Mapping[str, list[str]] = {}  # names, by reason


class _Manifest(BaseModel, strict=True):
    """The keys of city.json. Each format has only added keys, so the defaults read older ones."""

    imagery: Literal["photo", "rendered"]
    fingerprint: str = Field(pattern="^[0-9a-f]{16}$")
    portable_fingerprint: str | None = None
    credit: str = ""
    day: int = Field(default=0, ge=0)
    partly_seen: bool = False
    visits: int = Field(default=1, ge=1, le=MAX_VISITS)
    keyframes: bool = False
    paths: bool = False
    checksums: dict[str, str] = {}  # by the file's name
    sample_checksums: dict[str, str] = {}


@dataclass(frozen=True, eq=False)
class City:
    """A street graph with a panorama at each node, stored in the folder `path`.

    `open_city`, `import_city` and `generate_city` give one. It can be passed wherever a city's
    folder is taken.
    """

    path: Path
    graph: StreetGraph
    landmarks: np.ndarray  # [K, 2] latitude and longitude
    panoramas: np.ndarray  # uint8 RGB [N, H, W, 3], a read-only memory map
    imagery: str  # "photo" or "rendered"
    fingerprint: str  # tells this city from others, wherever its folder moves
    credit: str  # owed to the source's makers, wherever the city is shown
    day: int = 0  # on which the panoramas were rendered; 0 for photographs
    view: ViewSettings = PAPER_VIEW  # how `views` are cut; not stored with the city
    # uint8 [N, 128], by bearing clockwise from north: how many degrees of the picture's height were
    # seen there, and 0 for none. None where every node has a whole panorama.
    seen: np.ndarray | None = None
    visit_count: int = 1  # its own pictures, and each of `visit_folders`
    # The exact and the portable fingerprint. A run may hold either.
    fingerprints: frozenset[str] = frozenset()
    has_keyframes: bool = False
    has_paths: bool = False

    @property
    def visit_folders(self) -> list[Path]:
        """The folders of its further visits. Each is a city, with the same ids and places."""
        return [self.path / VISITS / str(number) for number in range(2, self.visit_count + 1)]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the panoramas out of a copy, which maps the stored file again."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        stored = getattr(self.panoramas, "filename", None)
        return state | {"panoramas": Path(stored)} if stored else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(stored := state["panoramas"], Path):
            found = open_city(stored.parent)
            if found.fingerprint != state["fingerprint"]:
                raise CitynavError(f"{stored.parent} is no longer the city that was copied")
            state = state | {"panoramas": found.panoramas}
        vars(self).update(state)

    def __repr__(self) -> str:
        count, height, width, _ = self.panoramas.shape
        day = f", day {self.day}" if self.day else ""
        pictures = f"{self.imagery} panoramas of {width}x{height}{day}"
        return f"<City {str(self.path)!r}: {count:,} nodes, {pictures}>"

    def __fspath__(self) -> str:
        return str(self.path)

    @cached_property
    def _projector(self) -> Projector:
        return Projector(self.panoramas, self.graph.heading_deg, self.view)

    def views(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """What agents see, RGB uint8 `[B, S, S, 3]`, at `nodes` `[B]` and bearings `[B]`."""
        return self._projector.views(nodes, bearing_deg)

    @cached_property
    def _views_seen(self) -> np.ndarray | None:
        return None if self.seen is None else views_seen(self.seen, self.view.field_of_view_deg)

    def has_seen(self, nodes: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        """Bool `[B]`: whether most of each of those `views` is what a camera saw."""
        if self._views_seen is None:
            return np.ones(nodes.shape, bool)
        return self._views_seen[nodes, nearest_bin(bearing_deg, SEEN_BINS)]

    def scene(self) -> Scene | None:
        """What the panoramas were rendered from; None for photographs."""
        if self.imagery != "rendered":
            return None
        with stored_archive(self.path / _SCENE) as arrays:
            integrity.check_scene(scene := Scene(**arrays))
        return scene

    def keyframes(self) -> Keyframes:
        """Open the keyframes of a city that `has_keyframes`, and verify their checksums."""
        check_file(self.path, JPEGS, _read_manifest(self.path).checksums)
        return Keyframes(self.path)

    def paths(self) -> TaughtPaths | None:
        """Open the city's taught paths, if it has any, and verify their checksums."""
        if not self.has_paths:
            return None
        for name in (TABLE, JPEGS, POINTS):
            check_file(self.path, f"{PATHS}/{name}", _read_manifest(self.path).checksums)
        return TaughtPaths(self.path / PATHS, self.graph.frame)


def is_city(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _PANORAMAS).is_file()


def open_city(folder: str | PathLike[str], view: ViewSettings = PAPER_VIEW) -> City:
    """Open the city in `folder`, whose `views` are cut as `view` says.

    A damaged city is refused. Only a sample of the panoramas is checked, to keep this quick.
    """
    city = _read_city(Path(folder), view)
    Band.of(city.panoramas).require_field(view.field_of_view_deg, city.path)
    for visit in city.visit_folders:
        if not is_city(visit):
            raise CitynavError(f"{visit} is missing or incomplete: it is a visit of {city.path}")
        _read_city(visit, view)
    return city


def verify_city(city: City) -> None:
    """Read what `open_city` leaves: the scene, paths and places, and every visit's pictures."""
    city.scene()
    city.paths()
    read_places(city.path)
    for each in (city, *map(open_city, city.visit_folders)):
        check_file(each.path, _PANORAMAS, _read_manifest(each.path).checksums)
        if each.has_keyframes:
            each.keyframes()


def write_city(
    folder: Path,
    graph: StreetGraph,
    landmarks: np.ndarray,
    panoramas: Iterable[np.ndarray],
    panorama_shape: tuple[int, int, int],
    scene: Scene | None = None,
    origin: Origin | None = None,
    day: int = 0,
    seen: np.ndarray | None = None,
    add_to: Callable[[Path], None] = lambda draft: None,
) -> City:
    """Store a city, streaming one panorama for each node. With no `scene` they are photographs.

    `add_to` may write more into the folder before it appears: keyframes, and further visits.
    """
    require_unused(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    needed, free = len(graph) * np.prod(panorama_shape), shutil.disk_usage(folder.parent).free
    if needed > free:
        raise CitynavError(f"{folder} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB are free")
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch, "city")
        draft.mkdir()
        arrays = _graph_arrays(graph, landmarks)
        if graph.street_name is not None:
            _write_street_names(draft / _STREET_NAMES, graph.street_name)
        np.savez(draft / _GRAPH, **arrays)
        if scene is not None:
            np.savez(draft / _SCENE, **_arrays(scene))
        _write_panoramas(draft / _PANORAMAS, panoramas, (len(graph), *panorama_shape))
        if seen is not None:
            np.save(draft / _SEEN, seen)
        add_to(draft)
        fingerprints = integrity.fingerprints(arrays, mapped_bytes(draft / _PANORAMAS), day, seen)
        _write_manifest(draft, fingerprints, day, origin or Origin())
        require_unused(folder)  # again, as rendering may have taken hours
        draft.rename(folder)
    return open_city(folder)


def _read_city(folder: Path, view: ViewSettings) -> City:
    manifest = _read_manifest(folder)
    with stored_archive(folder / _GRAPH) as arrays:
        integrity.check_landmarks(landmarks := arrays.pop("landmarks"))
        integrity.check_graph(graph := StreetGraph(**arrays, street_name=None))
    with reading_stored(folder / _PANORAMAS) as path:
        integrity.check_panoramas(columns := mapped_bytes(path), len(graph))
    seen = _read_seen(folder / _SEEN, len(graph)) if manifest.partly_seen else None
    for name in (_PANORAMAS, JPEGS):
        check_file(folder, name, manifest.sample_checksums, sampled=True)
    for name in (_GRAPH, _SEEN, _SCENE, TABLE):
        check_file(folder, name, manifest.checksums, max_mb=integrity.MAX_ARCHIVE_MB)
    hashed = _graph_arrays(graph, landmarks)
    exact, portable = integrity.fingerprints(hashed, columns, manifest.day, seen)
    if manifest.fingerprint != exact or manifest.portable_fingerprint not in (None, portable):
        files = ", ".join([_GRAPH, *[_SEEN] * manifest.partly_seen])
        raise CitynavError(
            f"{folder} is damaged: {files} and {_PANORAMAS} do not match the fingerprint in"
            f" {_MANIFEST}"
        )
    if (folder / _STREET_NAMES).exists():
        graph = replace(graph, street_name=_read_street_names(folder / _STREET_NAMES, graph))
    return City(
        folder,
        graph,
        landmarks,
        columns.swapaxes(1, 2),
        manifest.imagery,
        manifest.portable_fingerprint or exact,
        _printable(manifest.credit),
        manifest.day,
        view,
        seen,
        manifest.visits,
        frozenset((exact, portable)),
        manifest.keyframes,
        manifest.paths,
    )


def _read_manifest(folder: Path) -> _Manifest:
    if not os.path.isfile(path := folder / _MANIFEST):  # noqa: PTH113, as a name may be too long
        cause = f"it has no {_MANIFEST}" if os.path.lexists(folder) else "no such folder"
        raise CitynavError(f"{folder} is not a city: {cause}")
    with stored_json(path) as values:
        check_format(path, values["format_version"], FORMAT_VERSION)
        try:
            return _Manifest.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"its {fault['loc'][0]} is wrong: {fault['msg'].lower()}") from error


def _write_manifest(folder: Path, fingerprints: tuple[str, str], day: int, origin: Origin) -> None:
    """Describe the files that have been written into `folder`."""
    files = sorted([*folder.glob("*.np[yz]"), *folder.glob(f"{PATHS}/*.np[yz]")])
    large = [path for path in (folder / _PANORAMAS, folder / JPEGS) if path in files]
    manifest = _Manifest(
        imagery="rendered" if folder / _SCENE in files else "photo",
        fingerprint=fingerprints[0],
        portable_fingerprint=fingerprints[1],
        day=day,
        partly_seen=folder / _SEEN in files,
        visits=1 + len(list(folder.glob(f"{VISITS}/*/{_MANIFEST}"))),
        keyframes=folder / TABLE in files,
        paths=(folder / PATHS).exists(),
        checksums={path.relative_to(folder).as_posix(): checksum(path) for path in files},
        sample_checksums={path.name: checksum(path, sampled=True) for path in large},
    )
    values = {"format_version": FORMAT_VERSION} | manifest.model_dump(exclude_defaults=True)
    (folder / _MANIFEST).write_text(json.dumps(values | origin._asdict(), indent=2) + "\n")


def _printable(text: str) -> str:
    """Blank out control characters, and those that cannot be encoded for a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def _graph_arrays(graph: StreetGraph, landmarks: np.ndarray) -> dict[str, Any]:
    """The arrays of graph.npz. Street names stay out of it, and so out of the fingerprint."""
    return dict(_arrays(replace(graph, street_name=None)), landmarks=landmarks)


def _arrays(record: StreetGraph | Scene) -> dict[str, Any]:
    arrays = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: array for name, array in arrays.items() if array is not None}


def _read_seen(path: Path, nodes: int) -> np.ndarray:
    with reading_stored(path):
        if (seen := mapped_bytes(path)).shape != (nodes, SEEN_BINS):
            raise ValueError(f"it does not hold {SEEN_BINS} bearings of {nodes} nodes")
        return np.array(seen)


def _read_street_names(path: Path, graph: StreetGraph) -> np.ndarray:
    street_name = np.full(len(graph.edges), "", object)
    with stored_json(path) as named:
        for name, links in named.items():
            if not all(type(link) is int and 0 <= link < len(street_name) for link in links):
                raise ValueError(f"{name!r} names a link that is not there")
            street_name[links] = _printable(name)
    return street_name


def _write_street_names(path: Path, street_name: np.ndarray) -> None:
    links: dict[str, list[int]] = {}
    for link, name in enumerate(street_name):
        if name:
            links.setdefault(name, []).append(link)
    path.write_text(json.dumps(links) + "\n")


def _write_panoramas(path: Path, panoramas: Iterable[np.ndarray], shape: tuple[int, ...]) -> None:
    """Store them column by column, `[N, W, H, 3]`, so that a view is one run of memory."""
    count, height, width, _ = shape
    # Plain writes, not a memory map: a full disk is then an error and not a bus fault.
    with path.open("wb") as file:
        integrity.write_bytes_header(file, (count, width, height, 3))
        for _, panorama in zip(range(count), panoramas, strict=True):
            file.write(cv2.transpose(panorama).data)
