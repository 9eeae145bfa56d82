"""Running a pretrained backbone over a city's pictures."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from scipy.spatial import KDTree
from torch import Tensor
from tqdm import tqdm

from citynav.city.parallel import in_threads
from citynav.city.store import City
from citynav.city.visits import Visit
from citynav.errors import CitynavError
from citynav.files import reading
from citynav.perception.augmentation import augment
from citynav.perception.descriptor import Descriptor, standardise
from citynav.perception.features import BEARINGS, CityFeatures, quantise, unit
from citynav.perception.place_index import cluster

Views = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""RGB uint8 `[B, H, W, 3]` at nodes `[B]` and bearings `[B]`."""

_BATCH = 128
_FIT_VIEWS, _ERROR_VIEWS = 6144, 8192
_COMPASS_ERROR_DEG = 4.0
_LOOKALIKES, _NODES_COMPARED = 8, 128


def fit_descriptor(
    backbone: str, weights: Path, cities: Sequence[City], device: torch.device
) -> Descriptor:
    """With the published `weights`, and fitted to these cities' pictures."""
    descriptor = Descriptor(cities[0].view.shape, backbone)
    sample = np.concatenate([_changed_views(city, 0)[-1][:64] for city in cities])
    with reading(weights), torch.no_grad():
        tensors = safetensors.torch.load_file(weights)
        try:
            descriptor.backbone.load_published(tensors, standardise(torch.from_numpy(sample)))
        except (KeyError, RuntimeError) as error:
            raise CitynavError(
                f"{weights} does not hold the weights of {descriptor.backbone.repository}"
            ) from error
    descriptor.to(device)

    def pooled_pair(batch: int) -> Tensor:
        city = cities[batch % len(cities)]
        node, bearing_deg, changed = _changed_views(city, batch)
        pair = city.views(node, bearing_deg), changed
        return torch.stack([_run(descriptor.pooled, views, device) for views in pair])

    batches = _batches(_FIT_VIEWS, sum(len(city.graph) for city in cities))
    pairs = _in_batches([partial(pooled_pair, batch) for batch in batches], "fitting the encoder")
    descriptor.cpu().fit(*torch.cat(pairs, dim=1))
    return descriptor


def extract_features(
    descriptor: Descriptor,
    city: City,
    visits: Sequence[Visit],
    lanes: Sequence[tuple[np.ndarray, Views]],
    device: torch.device,
) -> CityFeatures:
    """Each of the `lanes` is a place `[N, 2]` beside each node, and the views from there."""
    nodes = len(city.graph)
    layers = [city.views, *(visit.views for visit in visits), *(views for _, views in lanes)]
    covered = np.ones((len(layers), nodes), bool)
    for layer, visit in enumerate(visits, 1):
        covered[layer] = visit.covered
    table = np.zeros((*covered.shape, BEARINGS, descriptor.projection.shape[1]), np.int8)
    descriptor.to(device)

    def fill(layer: int, some: np.ndarray) -> None:
        bearing_deg = np.tile(np.arange(BEARINGS) * 360 / BEARINGS, len(some))
        described = _run(descriptor, layers[layer](some.repeat(BEARINGS), bearing_deg), device)
        table[layer, some] = quantise(described.numpy()).reshape(len(some), BEARINGS, -1)

    def change(batch: int) -> tuple[np.ndarray, ...]:
        node, bearing_deg, views = _changed_views(city, _FIT_VIEWS + batch)
        return node, bearing_deg, _run(descriptor, views, device).numpy()

    changes = [partial(change, batch) for batch in _batches(_ERROR_VIEWS, nodes)]
    fills = [
        partial(fill, layer, some)
        for layer, shown in enumerate(map(np.flatnonzero, covered))
        for some in np.array_split(shown, -(-len(shown) * BEARINGS // _BATCH))
    ]
    done = _in_batches([*changes, *fills], f"computing the features of {city.path.name}")
    descriptor.cpu()
    node, bearing_deg, changed = map(np.concatenate, zip(*done[: len(changes)], strict=True))
    lanes_m = np.stack([city.graph.xy_m, *(xy_m for xy_m, _ in lanes)])
    kept, lookalikes = np.empty(len(node), np.float32), _lookalikes(table[0], city.graph.xy_m)
    features = CityFeatures(
        table, covered, lanes_m, kept, changed, lookalikes, *cluster(table, covered)
    )
    original = features.at(np.zeros_like(node), node, bearing_deg)
    kept[:] = (changed * original).sum(axis=1)
    changed -= kept[:, None] * original
    return features


def _batches(most_views: int, nodes: int) -> range:
    """A small city has only so many poses, but a fit needs more views than it keeps numbers."""
    return range(min(most_views, max(4 * BEARINGS * nodes, 4 * _BATCH)) // _BATCH)


def _changed_views(city: City, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Random nodes and bearings, and their views as they might look on another visit."""
    rng = np.random.default_rng(seed)
    node, bearing_deg = rng.integers(len(city.graph), size=_BATCH), rng.uniform(0, 360, _BATCH)
    views = city.views(node, rng.normal(bearing_deg, _COMPASS_ERROR_DEG))
    return node, bearing_deg, augment(views, rng)


@torch.no_grad()
def _run(network: Callable[[Tensor], Tensor], views: np.ndarray, device: torch.device) -> Tensor:
    return network(torch.from_numpy(views).to(device)).cpu()


def _in_batches(jobs: Sequence[Callable], doing: str) -> list:
    """A batch to each core, which is quicker than sharing out each small layer."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return list(tqdm(in_threads(jobs), doing, len(jobs), unit=" batches", disable=None))
    finally:
        torch.set_num_threads(threads)


def _lookalikes(table: np.ndarray, xy_m: np.ndarray) -> np.ndarray:
    """For each pose of `table` `[N, 32, 128]`, the most similar ones of other nodes nearby."""
    rows = np.empty((*table.shape[:2], _LOOKALIKES), np.int32)
    by_place = KDTree(xy_m).indices
    for nodes in np.array_split(by_place, -(-len(table) // _NODES_COMPARED)):
        vectors = torch.from_numpy(unit(table[nodes])).flatten(0, 1)
        similarity = (vectors @ vectors.T).view(len(nodes), BEARINGS, len(nodes), BEARINGS)
        similarity.diagonal(dim1=0, dim2=2).fill_(-2)
        node, bearing = np.divmod(similarity.flatten(2).topk(_LOOKALIKES)[1].numpy(), BEARINGS)
        rows[nodes] = nodes[node] * BEARINGS + bearing
    return rows
