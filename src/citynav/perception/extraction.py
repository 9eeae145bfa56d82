"""Fitting a descriptor to a city's views, and describing each node at every bearing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial import KDTree
from torch import Tensor

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.machine import in_threads
from citynav.perception.descriptors import (
    Descriptor,
    RegionDescriptor,
    VladDescriptor,
    build_descriptor,
)
from citynav.perception.features import BEARINGS, CityFeatures, SeenPoses, quantise, unit, views_of
from citynav.perception.retrieval import cluster
from citynav.progress import progress_bar

# Training's random changes to views. Scoring has its own, in `changes`, and shares none of this.
# They overshoot what one day or camera does, since they must stand in for every other one.

Picture = np.ndarray  # float32 RGB [H, W, 3], from 0 to 1
_LUMA = np.array([0.3, 0.59, 0.11], np.float32)


def augment(views: np.ndarray, rng: Generator) -> np.ndarray:
    """Each of uint8 `views` `[B, H, W, 3]`, with its own random choice of changes."""
    changed = np.empty_like(views)
    for index, view in enumerate(views):
        picture = view.astype(np.float32) / 255
        for change, chance in _CHANGES:
            if rng.random() < chance:
                picture = change(picture, rng).astype(np.float32, copy=False)
        if rng.random() < 0.35:
            _paste_clutter(picture, views[rng.integers(len(views))] / 255, rng)
        changed[index] = cv2.convertScaleAbs(picture.clip(0), alpha=255)
    return changed


def _smooth_field(
    picture: Picture, cells: int | np.integer, channels: int, rng: Generator
) -> np.ndarray:
    """Normal noise `[H, W, channels]` that varies over a `cells`th of the picture."""
    coarse = rng.standard_normal((cells, cells, channels), np.float32)
    field = cv2.resize(coarse, picture.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    return field.reshape(*picture.shape[:2], channels)


def _repaint_sky(picture: Picture, rng: Generator) -> Picture:
    """Sky is whatever hangs from the top edge, bright in blue and without an edge."""
    upper = picture[: len(picture) // 2]
    edge = abs(np.diff(upper, axis=0, prepend=upper[:1])) @ np.ones(3, np.float32)
    sky = np.logical_and.accumulate((upper[..., 2] > 0.62) & (edge < 0.14), axis=0)
    colour = rng.uniform(0, 1.1) * np.exp(rng.normal(0, 0.18, 3))
    clouds = 1 + rng.uniform(0, 0.2) * _smooth_field(upper, rng.integers(2, 7), 1, rng)
    upper[sky] = (colour * clouds)[sky]
    return picture


def _move_camera(picture: Picture, rng: Generator) -> Picture:
    """Zoom, pitch and roll, and the parallax of a step aside, which is greatest at the edges."""
    side = len(picture)
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j].astype(np.float32)
    zoom, roll, aside = np.exp(rng.normal(-0.03, 0.12)), rng.normal(0, 0.05), rng.normal(0, 0.25)
    nearness = np.maximum(abs(x) * rng.uniform(0, 1), y.clip(0) * rng.uniform(0, 1.5))
    across = zoom * (x + roll * y) + aside * nearness
    down = zoom * (y - roll * x) * (1 + aside * rng.uniform(0, 0.6) * x) + rng.normal(0, 0.11)
    maps = ((np.dstack([across, down]) + 1) * (side - 1) / 2).astype(np.float32)
    return cv2.remap(picture, maps, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _light_unevenly(picture: Picture, rng: Generator) -> Picture:
    return picture * np.exp(
        rng.uniform(0, 0.55) * _smooth_field(picture, rng.integers(2, 6), 1, rng)
    )


def _light_lamps(picture: Picture, rng: Generator) -> Picture:
    """After dark, some of what was darker than its surroundings, such as a window, shines."""
    luma = picture @ _LUMA
    dark = (cv2.blur(luma, (9, 9)) - luma).clip(0)[..., None]
    lit = _smooth_field(picture, rng.integers(6, 20), 1, rng) > rng.uniform(0, 1)
    return picture * rng.uniform(0.25, 0.7) + dark * lit * rng.uniform(2, 8) * (1, 0.85, 0.6)


def _tone(picture: Picture, rng: Generator) -> Picture:
    gains = np.exp(rng.normal(-0.15, 0.4) + rng.normal(0, 0.16, 3)).astype(np.float32)
    haze = rng.uniform(0, 0.4) * (rng.random() < 0.3)
    toned = cv2.pow(picture.clip(0), float(np.exp(rng.normal(0, 0.3)))) * gains
    return (toned * (1 - haze) + haze * 0.6).clip(0, 1)


def _desaturate(picture: Picture, rng: Generator) -> Picture:
    luma = (picture @ _LUMA)[..., None]
    return luma + (picture - luma) * max(rng.uniform(-1.2, 1.3), 0)


def _boost_contrast(picture: Picture, rng: Generator) -> Picture:
    local = cv2.blur(picture, (int(rng.integers(5, 40)),) * 2)
    return local + (picture - local) * rng.uniform(1.2, 2.5)


def _soften(picture: Picture, rng: Generator) -> Picture:
    across, down = rng.uniform(0.2, 1.8, 2) * len(picture) / 84
    return cv2.GaussianBlur(picture, (0, 0), across, sigmaY=down)


def _add_grain(picture: Picture, rng: Generator) -> Picture:
    shape = (*picture.shape[:2], rng.choice([1, 3]))
    return picture + rng.uniform(0, 0.09) * rng.standard_normal(shape, np.float32)


def _paste_clutter(picture: Picture, other: Picture, rng: Generator) -> None:
    """Boxes that stand on the ground: plain, or cut from another view."""
    side = len(picture)
    for _ in range(rng.integers(1, 4)):
        height, width = (side * np.exp(rng.uniform(-2.2, -0.6, 2))).astype(int)
        top = max(int(side * rng.uniform(0.55, 1)) - height, 0)
        left = rng.integers(-width // 2, side - width // 2)
        box = np.s_[top : top + height, max(left, 0) : left + width]
        plain = rng.random() * np.exp(rng.normal(0, 0.3, 3))
        picture[box] = plain if rng.random() < 0.5 else np.roll(other, side // 4, axis=0)[box]


_CHANGES: list[tuple[Callable[[Picture, Generator], Picture], float]] = [
    (_repaint_sky, 0.7),
    (_move_camera, 0.65),
    (_light_lamps, 0.2),
    (_light_unevenly, 0.5),
    (_tone, 0.8),
    (_desaturate, 0.5),
    (_boost_contrast, 0.15),
    (_soften, 0.25),
    (_add_grain, 0.25),
]


_COMPASS_ERROR_DEG = 4.0
_FEWEST_ROWS = 8
_RIDGE = 1e-3
_BATCH, _FEWEST_VIEWS = 128, 512
_FIT_VIEWS, _CHANGES_A_VIEW, _VLAD_VIEWS, _ERROR_VIEWS = 6144, 4, 1024, 4096
_EXACT_NODES, _INTERPOLATION_NODES = 4096, 24
_LOOKALIKES, _NODES_COMPARED = 8, 128


class Changed(NamedTuple):
    """B poses, and their views as they might look on another visit."""

    visit: np.ndarray
    node: np.ndarray
    bearing_deg: np.ndarray
    views: np.ndarray


class Samples:
    """Batches of `count`: of the city's whole panoramas, or else of what any visit saw."""

    def __init__(self, city: City, visits: Sequence[Visit], count: int) -> None:
        self._city, self._visits, self._count = city, visits, count
        self.seen = SeenPoses.of(city, visits)

    def views(self, visit: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        return views_of([self._city, *self._visits], visit, node, bearing_deg)

    def changed(self, seed: int) -> Changed:
        rng = np.random.default_rng(seed)
        visit, node, bearing_deg = self._poses(rng)
        views = self.views(visit, node, rng.normal(bearing_deg, _COMPASS_ERROR_DEG))
        return Changed(visit, node, bearing_deg, augment(views, rng))

    def poses(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._poses(np.random.default_rng(seed))

    def rows_seen(self) -> tuple[int, int] | None:
        """The first and the number of a view's rows that the camera saw; None if it saw them all.

        The city tells how many. They are those with most detail, since the rest repeat an edge.
        """
        if self._city.seen is None:
            return None
        cities = self._city, *(visit.source for visit in self._visits)
        heights_deg = [each.seen[each.seen > 0] for each in cities if each.seen is not None]
        half_rad = np.radians(np.median(np.concatenate(heights_deg)) / 2)
        count = max(int((abs(self._city.view.offsets) < np.tan(half_rad)).sum()), _FEWEST_ROWS)
        if count == self._city.view.size_px:
            return None
        views = self.views(*self.poses(0)).astype(np.float32)
        detail = np.sqrt(abs(np.diff(views, axis=1)).mean(axis=(0, 2, 3)))
        return int(np.convolve(detail, np.ones(count - 1), "valid").argmax()), count

    def _poses(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._city.seen is None or not self.seen:
            node = rng.integers(len(self._city.graph), size=self._count)
            return np.zeros_like(node), node, rng.uniform(0, 360, self._count)
        visit, node, bearing_deg = self.seen.pick(rng.random(self._count))
        return visit, node, bearing_deg + rng.uniform(-0.5, 0.5, self._count) * 360 / BEARINGS


class BearingInterpolation:
    """For views at every `gap`th bearing. Those on either side of a bearing show between them what
    it does, in other cells. Least squares finds which cells make up each of its regions.

    It is fitted to `panoramas`: each a node's views `[32, H, W, 3]`, clockwise from north.
    """

    @torch.no_grad()
    def __init__(self, descriptor: RegionDescriptor, gap: int, panoramas: Iterable[Tensor]) -> None:
        self._descriptor, self.gap = descriptor, gap
        pairs, wanted = [], []
        for cells in map(descriptor.cells, panoramas):
            pooled = cells @ descriptor.pooling
            pairs.append(torch.cat([cells, cells.roll(-gap, 0)], -1))
            wanted.append(torch.cat([pooled.roll(-turn, 0) for turn in range(gap)], -1))
        given, target = torch.cat(pairs), torch.cat(wanted)
        mean = given.mean(dim=0)
        spread = given.sub_(mean).flatten(0, 1)
        normal = spread.T @ spread
        normal.diagonal().add_(_RIDGE)
        self._mixing = torch.linalg.solve(normal, spread.T @ target.flatten(0, 1))
        self._offset = target.mean(dim=0) - mean @ self._mixing

    def __call__(self, views: Tensor) -> Tensor:
        """Descriptors `[nodes * 32, 128]` of `views` `[nodes * 32 / gap, H, W, 3]`."""
        cells = torch.cat([self._descriptor.cells(part) for part in views.split(BEARINGS)])
        cells = cells.unflatten(0, (-1, BEARINGS // self.gap))
        pooled = torch.cat([cells, cells.roll(-1, 1)], -1) @ self._mixing + self._offset
        by_turn = pooled.unflatten(-1, (self.gap, -1)).movedim(-2, 2)
        return self._descriptor.project(by_turn.flatten(0, 2).flatten(1))


def fit_descriptor(
    backbone: str,
    weights: Path,
    cities: Sequence[City],
    visits: Sequence[Sequence[Visit]],
    device: torch.device,
) -> Descriptor:
    """With the published `weights`, and fitted to these cities' pictures.

    Each city's `visits` count only if it was not seen all round.
    """
    descriptor = build_descriptor(cities[0].view.shape, backbone)
    samples = [Samples(*each, _BATCH) for each in zip(cities, visits, strict=True)]
    spans = [span for each in samples if (span := each.rows_seen())]
    if spans:
        descriptor.keep_rows(*min(spans, key=lambda span: span[1]))
    sample = np.concatenate([each.changed(0).views[:64] for each in samples])
    descriptor.load_published(weights, torch.from_numpy(sample))
    descriptor.to(device)

    def cells(batch: int) -> Tensor:
        source = samples[batch % len(cities)]
        return _run(descriptor.cells, source.views(*source.poses(batch)), device)

    def pooled_pair(batch: int) -> Tensor:
        source = samples[batch % len(cities)]
        *poses, changed = source.changed(batch)
        pair = source.views(*poses), changed
        return torch.stack([_run(descriptor.pooled, views, device) for views in pair])

    nodes, doing = sum(len(city.graph) for city in cities), "fitting the encoder"
    if isinstance(descriptor, VladDescriptor):
        batches = _batches(_VLAD_VIEWS, BEARINGS * nodes)
        found = in_batches([partial(cells, batch) for batch in batches], doing)
        descriptor.cpu().fit(torch.cat(found).unbind())
    elif isinstance(descriptor, RegionDescriptor):
        batches = _batches(_FIT_VIEWS, _CHANGES_A_VIEW * BEARINGS * nodes)
        found = in_batches([partial(pooled_pair, batch) for batch in batches], doing)
        descriptor.cpu().fit(*torch.cat(found, dim=1))
    return descriptor


def extract_features(
    descriptor: Descriptor, city: City, visits: Sequence[Visit], device: torch.device
) -> CityFeatures:
    nodes = len(city.graph)
    layers = [city.views, *(visit.views for visit in visits)]
    covered = np.ones((len(layers), nodes), bool)
    for layer, visit in enumerate(visits, 1):
        covered[layer] = visit.covered
    table = np.zeros((*covered.shape, BEARINGS, descriptor.projection.shape[1]), np.int8)
    samples, seen, blank = Samples(city, visits, _BATCH), None, None
    descriptor.to(device)
    if samples.seen:
        seen = samples.seen.by_visit
        blank = _run(descriptor, np.zeros((1, *city.view.shape), np.uint8), device).numpy()[0]
    wanted = covered[..., None].repeat(BEARINGS, axis=2) if seen is None else seen
    between = None if samples.seen else _interpolation(descriptor, city, device)

    def fill(layer: int, some: np.ndarray) -> None:
        node, bearing = some[:: between.gap if between else 1].T
        views = layers[layer](node, bearing * 360 / BEARINGS)
        table[layer][tuple(some.T)] = quantise(_run(between or descriptor, views, device).numpy())

    def change(batch: int) -> tuple[np.ndarray, ...]:
        *poses, views = samples.changed(_FIT_VIEWS + batch)
        return *poses, _run(descriptor, views, device).numpy()

    changes = [partial(change, batch) for batch in _batches(_ERROR_VIEWS, BEARINGS * nodes)]
    fills = [
        partial(fill, layer, some)
        for layer, poses in enumerate(map(np.argwhere, wanted))
        for some in _in_parts(poses, 1 if samples.seen else BEARINGS)
    ]
    done = in_batches([*changes, *fills], f"computing the features of {city.path.name}")
    descriptor.cpu()
    visit_number, node, bearing_deg, changed = map(
        np.concatenate, zip(*done[: len(changes)], strict=True)
    )
    kept, first = np.empty(len(node), np.float32), wanted.argmax(axis=0)[None, ..., None]
    known = table[0] if seen is None else np.take_along_axis(table, first, axis=0)[0]
    lookalikes, index = _lookalikes(known, wanted.max(axis=0), city), cluster(table, wanted)
    features = CityFeatures(table, covered, kept, changed, lookalikes, *index, seen, blank)
    original = features.at(visit_number, node, bearing_deg)
    kept[:] = (changed * original).sum(axis=1)
    changed -= kept[:, None] * original
    return features


def _interpolation(
    descriptor: Descriptor, city: City, device: torch.device
) -> BearingInterpolation | None:
    """For a city that is too large to describe at every bearing."""
    nodes = len(city.graph)
    wanted = 1 if nodes <= _EXACT_NODES else 2 if nodes <= 2 * _EXACT_NODES else 4
    # Neighbouring views must overlap by a quarter, or what lies between them is made up.
    widest = 0.75 * city.view.field_of_view_deg * BEARINGS / 360
    gap = max(each for each in (1, 2, 4) if each <= min(wanted, widest))
    if gap == 1 or not isinstance(descriptor, RegionDescriptor):
        return None
    sample = np.linspace(0, nodes - 1, _INTERPOLATION_NODES, dtype=np.int64)
    bearing_deg = np.arange(BEARINGS) * 360 / BEARINGS
    panoramas = (city.views(node.repeat(BEARINGS), bearing_deg) for node in sample)
    return BearingInterpolation(
        descriptor, gap, (torch.from_numpy(each).to(device) for each in panoramas)
    )


def _batches(most_views: int, wanted_views: int) -> range:
    """A small city has only so many poses, but a fit needs more views than it keeps numbers."""
    return range(min(most_views, max(wanted_views, _FEWEST_VIEWS)) // _BATCH)


def _in_parts(poses: np.ndarray, together: int) -> list[np.ndarray]:
    """Batches of `poses` `[P, 2]`, split only at multiples of `together`."""
    if not len(poses):
        return []
    parts = np.array_split(poses.reshape(-1, together, 2), -(-len(poses) // _BATCH))
    return [part.reshape(-1, 2) for part in parts]


@torch.no_grad()
def _run(network: Callable[[Tensor], Tensor], views: np.ndarray, device: torch.device) -> Tensor:
    return network(torch.from_numpy(views).to(device)).cpu()


def in_batches(jobs: Sequence[Callable], doing: str, unit: str = " batches") -> list:
    """A batch to each core, which is quicker than sharing out each small layer."""
    with at_most_threads(1):
        return list(progress_bar(in_threads(jobs), doing, len(jobs), unit=unit))


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """For each of PyTorch's operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(count, threads))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _lookalikes(table: np.ndarray, seen: np.ndarray, city: City) -> np.ndarray:
    """For each pose of `table` `[N, 32, 128]`, the most similar `seen` ones of nodes nearby."""
    rows = np.empty((*table.shape[:2], _LOOKALIKES), np.int32)
    by_place = KDTree(city.graph.xy_m).indices
    for nodes in np.array_split(by_place, -(-len(table) // _NODES_COMPARED)):
        vectors = torch.from_numpy(unit(table[nodes])).flatten(0, 1)
        similarity = (vectors @ vectors.T).view(len(nodes), BEARINGS, len(nodes), BEARINGS)
        similarity.masked_fill_(torch.from_numpy(~seen[nodes]), -2)
        similarity.diagonal(dim1=0, dim2=2).fill_(-2)
        node, bearing = np.divmod(similarity.flatten(2).topk(_LOOKALIKES)[1].numpy(), BEARINGS)
        rows[nodes] = nodes[node] * BEARINGS + bearing
    return rows
