"""Making a place database of a city's keyframes, and describing a robot's views to match."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional

from citynav.city.cameras.patches import PATCH_PX, Optics, rectified
from citynav.city.cameras.pictures import Cover
from citynav.city.geodesy import wrap_deg, yaw_rad_from_bearing
from citynav.city.keyframes import Keyframes
from citynav.city.store import City
from citynav.city.visits import MAX_TOLERANCE_M, Visit, drift_m
from citynav.errors import CitynavError
from citynav.perception.backbones import OnnxModel
from citynav.perception.database import MOST_PATCHES, PATCH_SIZE, Query
from citynav.perception.descriptors import VladDescriptor, imagenet_units, some_cells
from citynav.perception.extraction import in_batches
from citynav.perception.features import DESCRIPTOR_SIZE, quantise
from citynav.perception.retrieval import cluster

MODEL = "model."
MAX_VIEWS = 100_000  # of 34 kB each
_SPHERE_TURNS_DEG = range(0, 360, 60)
_FIT_VIEWS = 1024
_WHITENING = 0.375  # of the patches' features; 0.5 would be whole


class _Output(NamedTuple):
    """What the networks give for one view."""

    cells: Tensor  # float16 [384, rows * columns]
    grid: tuple[int, int]
    plugged: Tensor | None  # [size], from a user's model


class PlaceModel(nn.Module):
    """Describes rectified views. A user's `onnx` model takes VLAD's place in retrieval."""

    patch_mean: Tensor  # [384]
    patch_projection: Tensor  # [384, 128]
    onnx: Tensor | None  # the bytes of its file

    def __init__(self, onnx: bytes | None = None) -> None:
        super().__init__()
        self.descriptor, self._plugged = VladDescriptor(), OnnxModel(onnx) if onnx else None
        channels = self.descriptor.backbone.channels
        self.register_buffer("patch_mean", torch.zeros(channels))
        self.register_buffer("patch_projection", torch.zeros(channels, PATCH_SIZE))
        self.register_buffer("onnx", torch.tensor(np.frombuffer(onnx, np.uint8)) if onnx else None)
        if self._plugged:
            self.descriptor.fit_projection(torch.zeros(1, self._plugged.size))  # for the shapes

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "PlaceModel":
        model = cls(tensors["onnx"].numpy().tobytes() if "onnx" in tensors else None)
        model.load_state_dict(tensors)
        return model

    def forward(self, view: np.ndarray) -> Query:
        return self.query(self.run(view))

    @torch.no_grad()
    def run(self, view: np.ndarray) -> _Output:
        views = torch.tensor(view[None])
        cells = self.descriptor.cells(views.to(self.patch_mean.device))[0].half()
        plugged = self._plugged(imagenet_units(views)) if self._plugged else None
        return _Output(cells, (view.shape[0] // PATCH_PX, view.shape[1] // PATCH_PX), plugged)

    def query(self, output: _Output) -> Query:
        cells = output.cells.float()
        pooled = self.descriptor.pool(cells[None])[0] if output.plugged is None else output.plugged
        descriptor = self.descriptor.project(pooled.to(cells.device))
        patches = functional.normalize((cells.T - self.patch_mean) @ self.patch_projection)
        return Query(descriptor.cpu().numpy(), patches.unflatten(0, output.grid).cpu().numpy())

    def fit(self, outputs: Sequence[_Output]) -> None:
        device, cells = self.patch_mean.device, [each.cells.cpu() for each in outputs]
        self.cpu()
        if plugged := [each.plugged for each in outputs if each.plugged is not None]:
            self.descriptor.fit_projection(torch.stack(plugged))
        else:
            self.descriptor.fit(cells)
        sample = some_cells(cells)
        powers, axes = torch.linalg.eigh(sample.cov().double())
        powers, axes = powers[-PATCH_SIZE:], axes[:, -PATCH_SIZE:]
        self.patch_mean.copy_(sample.mean(dim=1))
        self.patch_projection.copy_(axes / powers.clamp(min=1e-6) ** _WHITENING)
        self.to(device)


class Reference(NamedTuple):
    keyframes: Keyframes
    number: int
    turn_deg: float
    pose: tuple[float, ...]  # x, y and yaw
    sequence: int

    def view(self) -> np.ndarray | None:
        return rectified(self.keyframes[self.number], self.turn_deg)


def map_keyframes(
    city: City, visits: Sequence[Visit], weights: Path, onnx: bytes | None, device: torch.device
) -> dict[str, Tensor]:
    """Describe all keyframes, as the tensors for `PlaceDatabase.of_keyframes`.

    Those of the `PlaceModel` come with them, under the prefix `MODEL`.
    """
    model, references = PlaceModel(onnx), list(references_of(city, visits))
    if len(references) > MAX_VIEWS:
        raise CitynavError(
            f"the keyframes of {city.path} make {len(references):,} views, more than the"
            f" {MAX_VIEWS:,} allowed: cut a region, hold out visits, or set place_model=none"
        )
    model.descriptor.load_published(weights, torch.zeros(0, PATCH_PX, PATCH_PX, 3))
    model.to(device)
    count, doing = len(references), f"mapping the keyframes of {city.path.name}"
    vectors, grids = np.zeros((count, DESCRIPTOR_SIZE), np.int8), np.zeros((count, 2), np.int64)
    patches = np.zeros((count, MOST_PATCHES, PATCH_SIZE), np.int8)

    def run(row: int) -> _Output | None:
        return None if (view := references[row].view()) is None else model.run(view)

    def store(row: int, output: _Output | None) -> None:
        if output:
            descriptor, features = model.query(output)
            assert features is not None
            vectors[row], grids[row] = quantise(descriptor), output.grid
            patches[row, : output.cells.shape[1]] = quantise(features.reshape(-1, PATCH_SIZE))

    first, rest = np.split(np.random.default_rng(0).permutation(count), [_FIT_VIEWS])
    outputs = in_batches([partial(run, row) for row in first], doing, " views")
    if not any(outputs):
        raise CitynavError(f"the keyframes of {city.path} show too little to recognise a place by")
    model.fit([each for each in outputs if each])
    for row, output in zip(first, outputs, strict=True):
        store(row, output)
    del outputs
    if len(rest):
        jobs = [partial(lambda row: store(row, run(row)), row) for row in rest]
        in_batches(jobs, doing, " views")
    arrays = {
        "poses": np.array([each.pose for each in references]),
        "sequence": np.array([each.sequence for each in references]),
        "vectors": vectors,
        "patches": patches,
        "grids": grids,
    }
    if not (shown := grids[:, 0] > 0).all():
        arrays = {name: array[shown] for name, array in arrays.items()}
    clusters = cluster(arrays["vectors"], shown[shown])
    arrays |= zip(("centroids", "start", "rows"), clusters, strict=True)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors | {k: v.contiguous() for k, v in model.cpu().state_dict(prefix=MODEL).items()}


def _turns_deg(optics: Optics) -> list[float]:
    if not isinstance(optics, Cover):
        return [0.0]
    middle_deg = 360 * (optics.left + optics.width / 2 - 0.5) * (optics.width < 1)
    return [middle_deg + turn for turn in (_SPHERE_TURNS_DEG if optics.width > 0.5 else [0])]


def references_of(city: City, visits: Sequence[Visit]) -> Iterator[Reference]:
    """Yield a view of each flat keyframe, and several of a sphere, the first facing its travel."""
    graph, first_sequence, own = city.graph, 0, (city.path, *city.visit_folders)
    for source in (city, *(visit.source for visit in visits)):
        poses = (keyframes := source.keyframes()).poses
        xy_m = graph.frame.to_xy_m(poses.lat_deg, poses.lng_deg)
        near = np.ones(len(keyframes), bool)
        if source.path not in own:
            if (shift_m := drift_m(graph, source.graph)) is not None:
                nodes_m = graph.frame.to_xy_m(source.graph.lat_deg, source.graph.lng_deg)
                xy_m += shift_m[KDTree(nodes_m).query(xy_m)[1]]
            near = KDTree(graph.xy_m).query(xy_m)[0] < MAX_TOLERANCE_M
        for index in np.flatnonzero(near).tolist():
            optics, sequence = keyframes.optics(index), first_sequence + poses.sequence[index]
            for off_deg in _turns_deg(optics):
                bearing_deg = poses.ahead_deg[index] + off_deg
                turn_deg = float(wrap_deg(bearing_deg - poses.bearing_deg[index]))
                pose = *xy_m[index], float(yaw_rad_from_bearing(bearing_deg))
                yield Reference(keyframes, index, turn_deg, pose, sequence)
        first_sequence += int(poses.sequence.max()) + 1
