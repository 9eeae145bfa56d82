"""A city's folder: reading it, and writing it whole or not at all."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from citynav.city.graph import StreetGraph
from citynav.city.render.scene import Scene
from citynav.city.views.projection import PAPER_VIEW, Projector, ViewSettings
from citynav.city.views.seen import nearest_bin, views_seen
from citynav.city.views.sizes import Band
from citynav.errors import CitynavError
from citynav.files import check_format, reading, require_unused

FORMAT_VERSION = 2  # a city that needs nothing of it is still written as 1
SEEN_BINS = 128
VISITS = "visits"
_MANIFEST, _GRAPH, _PANORAMAS, _SCENE = "city.json", "graph.npz", "panoramas.npy", "scene.npz"
_STREET_NAMES, _SEEN = "street_names.json", "seen.npy"


class Origin(NamedTuple):
    """What an import has to say about its source."""

    credit: str = ""
    skipped: Mapping[str, list[str]] = {}  # names, by reason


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
        with _stored_arrays(self.path / _SCENE) as arrays:
            return Scene(**arrays)


def is_city(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _PANORAMAS).is_file()


def open_city(folder: str | PathLike[str], view: ViewSettings = PAPER_VIEW) -> City:
    """The city in `folder`, whose `views` are cut as `view` says. No panorama is read yet."""
    folder = Path(folder)
    if not (folder / _MANIFEST).is_file():
        cause = f"it has no {_MANIFEST}" if folder.exists() else "no such folder"
        raise CitynavError(f"{folder} is not a city: {cause}")
    with reading(folder / _MANIFEST) as path:
        manifest = json.loads(path.read_bytes())
        check_format(path, manifest["format_version"], FORMAT_VERSION)
        metadata = manifest["imagery"], manifest["fingerprint"], manifest.get("credit", "")
        if type(day := manifest.get("day", 0)) is not int or day < 0:
            raise ValueError("its day is not a whole number from 0 up")
        if type(visits := manifest.get("visits", 1)) is not int or not 1 <= visits <= 1000:
            raise ValueError("its visits are not a whole number from 1 to 1,000")
    with _stored_arrays(folder / _GRAPH) as arrays:
        graph = StreetGraph(**{name: arrays[name] for name in arrays if name != "landmarks"})
        landmarks = arrays["landmarks"]
        columns = np.stack([graph.lat_deg, graph.lng_deg, graph.heading_deg])
        if columns.shape != (3, len(graph)) or not np.isfinite(columns).all():
            raise ValueError("a node lacks a position or a heading")
        if ((graph.edges < 0) | (graph.edges >= len(graph))).any():
            raise ValueError("a link names a node that is not there")
    if (folder / _STREET_NAMES).exists():
        graph = replace(graph, street_name=_read_street_names(folder / _STREET_NAMES, graph))
    with reading(folder / _PANORAMAS) as path:
        panoramas = np.lib.format.open_memmap(path, "r").swapaxes(1, 2)
        count, height, width, channels = panoramas.shape
        too_small = min(height, width) < 2
        if too_small or (count, channels, panoramas.dtype) != (len(graph), 3, np.uint8):
            raise ValueError(f"it does not hold {len(graph)} RGB panoramas")
    Band.of(panoramas).require_field(view.field_of_view_deg, folder)
    seen = _read_seen(folder / _SEEN, len(graph)) if manifest.get("partly_seen") else None
    city = City(folder, graph, landmarks, panoramas, *metadata, day, view, seen, visits)
    for visit in city.visit_folders:
        if not is_city(visit):
            raise CitynavError(f"{visit} is missing or incomplete: it is a visit of {folder}")
    return city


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

    `add_to` may write more into the folder before it appears, such as `visits/2` and so on.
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
        arrays: dict[str, Any] = dict(_arrays(graph), landmarks=landmarks)
        # Names stay out of the graph's file, and so out of the fingerprint.
        if (street_name := arrays.pop("street_name", None)) is not None:
            _write_street_names(draft / _STREET_NAMES, street_name)
        np.savez(draft / _GRAPH, **arrays)
        if scene is not None:
            np.savez(draft / _SCENE, **_arrays(scene))
        _write_panoramas(draft / _PANORAMAS, panoramas, (len(graph), *panorama_shape))
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values()))
        # The same streets with other pictures are another city.
        digest.update(np.load(draft / _PANORAMAS, mmap_mode="r")[:: len(graph) // 16 + 1].tobytes())
        if day:  # The pictures sampled, as in a tunnel, may look alike on two days.
            digest.update(f"day {day}".encode())
        if seen is not None:
            np.save(draft / _SEEN, seen)
            digest.update(seen.tobytes())
        add_to(draft)
        added: dict[str, Any] = {} if seen is None else {"partly_seen": True}
        if others := len(list(draft.glob(f"{VISITS}/*/{_MANIFEST}"))):
            added["visits"] = 1 + others
        manifest = {
            "format_version": FORMAT_VERSION if added else 1,
            "imagery": "photo" if scene is None else "rendered",
            "fingerprint": digest.hexdigest()[:16],
            **(origin or Origin())._asdict(),
            **({"day": day} if day else {}),
            **added,
        }
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        require_unused(folder)  # again, as rendering may have taken hours
        draft.rename(folder)
    return open_city(folder)


@contextmanager
def _stored_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """`np.load` would take a file that is cut within its first bytes for a pickle, and say so."""
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        yield arrays


def _arrays(record: StreetGraph | Scene) -> dict[str, Any]:
    arrays = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: array for name, array in arrays.items() if array is not None}


def _read_seen(path: Path, nodes: int) -> np.ndarray:
    with reading(path):
        seen = np.lib.format.open_memmap(path, "r")
        if (seen.shape, seen.dtype) != ((nodes, SEEN_BINS), np.uint8):
            raise ValueError(f"it does not hold {SEEN_BINS} bearings of {nodes} nodes")
        return np.array(seen)


def _read_street_names(path: Path, graph: StreetGraph) -> np.ndarray:
    street_name = np.full(len(graph.edges), "", object)
    with reading(path):
        for name, links in json.loads(path.read_bytes()).items():
            if not all(type(link) is int and 0 <= link < len(street_name) for link in links):
                raise ValueError(f"{name!r} names a link that is not there")
            street_name[links] = name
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
