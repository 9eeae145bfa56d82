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
from typing import Any, NamedTuple

import cv2
import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.integrity import (
    MAX_ARCHIVE_MB,
    check_file,
    check_graph,
    check_landmarks,
    check_panoramas,
    check_scene,
    checksum,
    fingerprint_of,
    mapped_bytes,
    stored_archive,
    without_last_bits,
)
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
    """What an import has to say about its source."""

    credit: str = ""
    skipped: Mapping[str, list[str]] = {}  # names, by reason


class _Manifest(NamedTuple):
    imagery: str
    fingerprint: str
    portable_fingerprint: str | None  # an older city has none
    credit: str
    day: int
    visits: int
    partly_seen: bool
    has_keyframes: bool
    has_paths: bool
    checksums: dict[str, str]  # by the file's name; an older city has none
    sample_checksums: dict[str, str]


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
    # Its own, and the one that it would have if an older or a newer citynav had made it here.
    fingerprints: frozenset[str] = frozenset()
    has_keyframes: bool = False
    has_paths: bool = False

    @property
    def visit_folders(self) -> list[Path]:
        """Further pictures of some of its nodes. Each is a city, with the same ids and places."""
        return [self.path / VISITS / str(number) for number in range(2, self.visit_count + 1)]

    def __getstate__(self) -> dict[str, Any]:
        """A copy maps the stored panoramas again, and does not carry them."""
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
            check_scene(scene := Scene(**arrays))
        return scene

    def keyframes(self) -> Keyframes:
        """Of a city that `has_keyframes`. All their bytes are checked."""
        check_file(self.path, JPEGS, _read_manifest(self.path).checksums)
        return Keyframes(self.path)

    def paths(self) -> TaughtPaths | None:
        """Its taught paths, if it has any. All their bytes are checked."""
        if not self.has_paths:
            return None
        for name in (TABLE, JPEGS, POINTS):
            check_file(self.path, f"{PATHS}/{name}", _read_manifest(self.path).checksums)
        return TaughtPaths(self.path / PATHS, self.graph.frame)


def is_city(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _PANORAMAS).is_file()


def open_city(folder: str | PathLike[str], view: ViewSettings = PAPER_VIEW) -> City:
    """The city in `folder`, whose `views` are cut as `view` says.

    Damage is refused, but of the panoramas only a sample is read for that.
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
        columns = mapped_bytes(draft / _PANORAMAS)
        if seen is not None:
            np.save(draft / _SEEN, seen)
        add_to(draft)
        visits = 1 + len(list(draft.glob(f"{VISITS}/*/{_MANIFEST}")))
        exact, portable = _fingerprints(arrays, columns, day, seen)
        manifest = {
            "format_version": FORMAT_VERSION,
            "imagery": "photo" if scene is None else "rendered",
            "fingerprint": exact,
            "portable_fingerprint": portable,
            **(origin or Origin())._asdict(),
            **({"day": day} if day else {}),
            **({} if seen is None else {"partly_seen": True}),
            **({"visits": visits} if visits > 1 else {}),
            **({"keyframes": True} if (draft / TABLE).exists() else {}),
            **({"paths": True} if (draft / PATHS).exists() else {}),
            "checksums": {
                path.relative_to(draft).as_posix(): checksum(path)
                for folder in (draft, draft / PATHS)
                for path in sorted(folder.glob("*.np[yz]"))
            },
            "sample_checksums": {
                name: checksum(draft / name, sampled=True)
                for name in (_PANORAMAS, JPEGS)
                if (draft / name).exists()
            },
        }
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        require_unused(folder)  # again, as rendering may have taken hours
        draft.rename(folder)
    return open_city(folder)


def _read_city(folder: Path, view: ViewSettings) -> City:
    manifest = _read_manifest(folder)
    with stored_archive(folder / _GRAPH) as arrays:
        check_landmarks(landmarks := arrays.pop("landmarks"))
        check_graph(graph := StreetGraph(**arrays, street_name=None))
    with reading_stored(folder / _PANORAMAS) as path:
        check_panoramas(columns := mapped_bytes(path), len(graph))
    seen = _read_seen(folder / _SEEN, len(graph)) if manifest.partly_seen else None
    for name in (_PANORAMAS, JPEGS):
        check_file(folder, name, manifest.sample_checksums, sampled=True)
    for name in (_GRAPH, _SEEN, _SCENE, TABLE):
        check_file(folder, name, manifest.checksums, max_mb=MAX_ARCHIVE_MB)
    exact, portable = _fingerprints(_graph_arrays(graph, landmarks), columns, manifest.day, seen)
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
        manifest.credit,
        manifest.day,
        view,
        seen,
        manifest.visits,
        frozenset((exact, portable)),
        manifest.has_keyframes,
        manifest.has_paths,
    )


def _fingerprints(
    arrays: Mapping[str, np.ndarray], columns: np.ndarray, day: int, seen: np.ndarray | None
) -> tuple[str, str]:
    """The exact one, by which older runs know a city, and the one that any processor gives."""
    exact = fingerprint_of(arrays.values(), columns, day, seen)
    return exact, fingerprint_of(without_last_bits(arrays), columns, day, seen)


def _read_manifest(folder: Path) -> _Manifest:
    if not os.path.isfile(path := folder / _MANIFEST):  # noqa: PTH113, as a name may be too long
        cause = f"it has no {_MANIFEST}" if os.path.lexists(folder) else "no such folder"
        raise CitynavError(f"{folder} is not a city: {cause}")
    with stored_json(path) as told:
        check_format(path, told["format_version"], FORMAT_VERSION)
        if (imagery := told["imagery"]) not in ("photo", "rendered"):
            raise ValueError("its imagery is neither photo nor rendered")
        if not re.fullmatch("[0-9a-f]{16}", str(fingerprint := told["fingerprint"])):
            raise ValueError("its fingerprint is not 16 hexadecimal digits")
        if not isinstance(credit := told.get("credit", ""), str):
            raise ValueError("its credit is not a text")
        if type(day := told.get("day", 0)) is not int or day < 0:
            raise ValueError("its day is not a whole number from 0 up")
        if type(visits := told.get("visits", 1)) is not int or not 1 <= visits <= MAX_VISITS:
            raise ValueError(f"its visits are not a whole number from 1 to {MAX_VISITS}")
        checksums = told.get("checksums", {}), told.get("sample_checksums", {})
        if not all(isinstance(each, dict) for each in checksums):
            raise ValueError("its checksums are not listed by file")
    fingerprints = fingerprint, told.get("portable_fingerprint")
    has = bool(told.get("partly_seen")), bool(told.get("keyframes")), bool(told.get("paths"))
    return _Manifest(imagery, *fingerprints, _printable(credit), day, visits, *has, *checksums)


def _printable(text: str) -> str:
    """Without what would steer a terminal, or could not be encoded for one."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def _graph_arrays(graph: StreetGraph, landmarks: np.ndarray) -> dict[str, Any]:
    """Names stay out of the graph's file, and so out of the fingerprint."""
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
    """Column by column, `[N, W, H, 3]`, which makes a view one run of memory."""
    count, height, width, _ = shape
    # Plain writes, not a memory map: a full disk is then an error and not a bus fault.
    with path.open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, width, height, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        for _, panorama in zip(range(count), panoramas, strict=True):
            file.write(cv2.transpose(panorama).data)
