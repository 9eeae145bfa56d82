"""Fitting a descriptor to a city's views, and describing each node at every bearing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.machine import in_threads
from citynav.perception.augmentation import augment
from citynav.perception.descriptors import (
    Descriptor,
    RegionDescriptor,
    VladDescriptor,
    build_descriptor,
)
from citynav.perception.features import BEARINGS, CityFeatures, SeenPoses, quantise, unit, views_of
from citynav.perception.retrieval import cluster
from citynav.progress import progress_bar

_COMPASS_ERROR_DEG = 4.0
_FEWEST_ROWS = 8
_RIDGE = 1e-3
_BATCH, _FEWEST_VIEWS = 128, 512
_FIT_VIEWS, _CHANGES_A_VIEW, _VLAD_VIEWS, _ERROR_VIEWS = 6144, 4, 1024, 4096
_EXACT_NODES, _INTERPOLATION_NODES = 4096, 24
_LOOKALIKES, _NODES_COMPARED = 8, 128


class _Samples:
    """Random batches of views: from the city's whole panoramas, or else from what any visit saw."""

    def __init__(self, city: City, visits: Sequence[Visit]) -> None:
        self._city, self._visits = city, visits
        self.seen = SeenPoses.of(city, visits)

    def views(self, visit: np.ndarray, node: np.ndarray, bearing_deg: np.ndarray) -> np.ndarray:
        return views_of([self._city, *self._visits], visit, node, bearing_deg)

    def changed(self, seed: int) -> tuple[np.ndarray, ...]:
        """Draw poses, and their views as they might look on another visit."""
        rng = np.random.default_rng(seed)
        visit, node, bearing_deg = self.poses(rng)
        views = self.views(visit, node, rng.normal(bearing_deg, _COMPASS_ERROR_DEG))
        return visit, node, bearing_deg, augment(views, rng)

    def rows_seen(self) -> tuple[int, int] | None:
        """The first and the number of a view's rows that the camera saw; None if it saw them all.

        `City.seen` gives their number. They are the most detailed rows, since the rest repeat an
        edge.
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

    def poses(self, seed: int | np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw visits, nodes and bearings, each `[B]`."""
        rng = np.random.default_rng(seed)
        if self._city.seen is None or not self.seen:
            node = rng.integers(len(self._city.graph), size=_BATCH)
            return np.zeros_like(node), node, rng.uniform(0, 360, _BATCH)
        visit, node, bearing_deg = self.seen.pick(rng.random(_BATCH))
        return visit, node, bearing_deg + rng.uniform(-0.5, 0.5, _BATCH) * 360 / BEARINGS


class _BearingInterpolation:
    """Describes all bearings from the views at every `gap`th one, to save time.

    The views on either side of a bearing show the same things in other cells, and least squares
    finds how to mix those. It is fitted to `panoramas`: each a node's views `[32, H, W, 3]`,
    clockwise from north.
    """

    @torch.no_grad()
    def __init__(self, descriptor: RegionDescriptor, gap: int, panoramas: Iterable[Tensor]) -> None:
        self._descriptor, self.gap = descriptor, gap
        pairs, wanted = [], []
        for cells in map(descriptor.cells, panoramas):
            pooled = cells @ descriptor.pooling
            pairs.append(torch.cat([cells, cells.roll(-gap, 0)], -1))
            wanted.append(torch.cat([pooled.roll(-turn, 0) for turn in range(gap)], -1))
        inputs, target = torch.cat(pairs), torch.cat(wanted)
        mean = inputs.mean(dim=0)
        spread = inputs.sub_(mean).flatten(0, 1)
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
    """Load a descriptor's published `weights`, and fit it to these cities' pictures.

    Each city's `visits` count only if it was not seen all round.
    """
    descriptor = build_descriptor(cities[0].view.shape, backbone)
    samples = [_Samples(*each) for each in zip(cities, visits, strict=True)]
    spans = [span for each in samples if (span := each.rows_seen())]
    if spans:
        descriptor.keep_rows(*min(spans, key=lambda span: span[1]))
    sample = np.concatenate([each.changed(0)[-1][:64] for each in samples])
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
    """Describe every node at every bearing, and sample the errors that changed views make."""
    nodes = len(city.graph)
    layers = [city.views, *(visit.views for visit in visits)]
    covered = np.ones((len(layers), nodes), bool)
    for layer, visit in enumerate(visits, 1):
        covered[layer] = visit.covered
    table = np.zeros((*covered.shape, BEARINGS, descriptor.projection.shape[1]), np.int8)
    samples, seen, blank = _Samples(city, visits), None, None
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
) -> _BearingInterpolation | None:
    """Fit an interpolation if the city is too large to describe at every bearing."""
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
    return _BearingInterpolation(
        descriptor, gap, (torch.from_numpy(each).to(device) for each in panoramas)
    )


def _batches(most_views: int, wanted_views: int) -> range:
    """Number the batches for a fit, which needs several hundred views even in a small city."""
    return range(min(most_views, max(wanted_views, _FEWEST_VIEWS)) // _BATCH)


def _in_parts(poses: np.ndarray, together: int) -> list[np.ndarray]:
    """Batches of `poses` `[P, 2]`, split only at multiples of `together`."""
    if not len(poses):
        return []
    parts = np.array_split(poses.reshape(-1, together, 2), -(-len(poses) // _BATCH))
    return [part.reshape(-1, 2) for part in parts]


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


@torch.no_grad()
def _run(network: Callable[[Tensor], Tensor], views: np.ndarray, device: torch.device) -> Tensor:
    return network(torch.from_numpy(views).to(device)).cpu()


def in_batches(jobs: Sequence[Callable], doing: str, unit: str = " batches") -> list:
    """Run a job on each core, which is quicker than sharing out each small layer."""
    with at_most_threads(1):
        return list(progress_bar(in_threads(jobs), doing, len(jobs), unit=unit))


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Limit the threads of each PyTorch operation within the block."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(count, threads))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
