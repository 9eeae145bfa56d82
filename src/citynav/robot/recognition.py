"""The place database and the descriptor by which a run's robot finds its place."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from citynav.agents.checkpoint import MAX_CHECKPOINT_MB
from citynav.agents.mapped import CityMap
from citynav.agents.tensor_files import check_checksum, read_header
from citynav.agents.weights import DESCRIPTOR, Weights, pathway_for
from citynav.city.cameras.rectification import MOST_COLUMNS, MOST_ROWS, PATCH_PX
from citynav.city.geodesy import bearing_deg_from_yaw
from citynav.city.store import City
from citynav.city.visits import Visit, own_visits
from citynav.errors import CitynavError
from citynav.files import reading_stored
from citynav.learning.feature_store import (
    features_file,
    keyframe_map_file,
    maps_keyframes,
    new_descriptor,
)
from citynav.learning.run import Run
from citynav.perception.database import PlaceDatabase, Query
from citynav.perception.features import CityFeatures
from citynav.perception.mapping import MODEL, PlaceModel, Reference, references_of

_BACKBONE = "resnet18"
_M_A_RAD = 20.0  # at which a turn counts against a distance, in choosing a picture to show


def recogniser_of(run: Run, city: City, device: torch.device) -> "Recogniser":
    """A mapped run holds all of it. For a map-free one it comes from the cache, or is computed."""
    pathway = pathway_for(city, run.city_records, run.folder)
    if (own := run.places_file(run.city_records[pathway].fingerprint)).exists():
        return KeyframeRecogniser(run, city, device, own)
    if maps_keyframes(run, city):
        return KeyframeRecogniser(run, city, device, keyframe_map_file(run, city))
    return ViewRecogniser(run, city, device, pathway)


class ViewRecogniser:
    """By the agent's own views from the city's nodes."""

    def __init__(self, run: Run, city: City, device: torch.device, pathway: int) -> None:
        self._run, self.city, self._device, self.view_shape = run, city, device, city.view.shape
        if run.weights.under(DESCRIPTOR):
            descriptor = run.weights.build_descriptor()
        else:  # it is then localised as a `mapped` run in its city would be
            network = run.config.network.model_copy(update={"encoder": _BACKBONE})
            config = run.config.model_copy(update={"network": network})
            descriptor = new_descriptor(run := replace(run, config=config), [city])
        if run.weights.is_mapped:
            self.database = CityMap.from_tensors(run.weights.under(f"maps.{pathway}.")).database()
        else:
            features = CityFeatures.read(features_file(run, city, descriptor))
            table, clusters = features.table, (features.centroids, features.start, features.rows)
            self.database = PlaceDatabase.of_nodes(city.graph.xy_m, table, clusters)
        self._descriptor = descriptor.to(device)

    @torch.no_grad()
    def describe(self, view: np.ndarray) -> Query:
        if view.shape != self.view_shape:
            raise CitynavError(f"a view is {view.shape}, and the run's are {self.view_shape}")
        return Query(
            self._descriptor(torch.tensor(view[None], device=self._device))[0].cpu().numpy()
        )

    def reference_view(self, pose: np.ndarray) -> np.ndarray | None:
        """What the map has nearest to a `pose` `[3]`."""
        node = np.array([self.city.graph.distances_m(pose[:2]).argmin()])
        at = node, bearing_deg_from_yaw(pose[2:])
        layers: list[City | Visit] = [self.city, *_visits_at_hand(self._run, self.city)]
        return next((each.views(*at)[0] for each in layers if each.has_seen(*at)[0]), None)


class KeyframeRecogniser:
    """By a recorded city's keyframes, of which `path` is the map. It takes rectified views."""

    view_shape = MOST_ROWS * PATCH_PX, MOST_COLUMNS * PATCH_PX, 3  # at most

    def __init__(self, run: Run, city: City, device: torch.device, path: Path) -> None:
        self._run, self.city = run, city
        with reading_stored(path, MAX_CHECKPOINT_MB), path.open("rb") as file:
            if not check_checksum(read_header(file), file):
                raise ValueError("it has no checksum")
            stored = Weights(safetensors.torch.load_file(path), {})
            if name := stored.first_not_finite():
                raise ValueError(f"{name} is not finite")
            self._model = PlaceModel.from_tensors(stored.under(MODEL)).to(device)
            self.database = PlaceDatabase.of_keyframes(
                {k: v.numpy() for k, v in stored.tensors.items()}
            )

    def describe(self, view: np.ndarray) -> Query:
        sides = zip(view.shape[:2], self.view_shape, strict=False)
        if view.shape[2:] != (3,) or any(
            side % PATCH_PX or not 0 < side <= most for side, most in sides
        ):
            raise CitynavError(
                f"a rectified view is {view.shape}, and must be whole patches of {PATCH_PX} pixels"
                f" up to {self.view_shape}"
            )
        return self._model(view)

    def reference_view(self, pose: np.ndarray) -> np.ndarray | None:
        """What the map has nearest to a `pose` `[3]`."""
        if not self._references:
            return None
        poses = np.array([each.pose for each in self._references])
        turn_rad = abs(np.angle(np.exp(1j * (poses[:, 2] - pose[2]))))
        away_m = np.linalg.norm(poses[:, :2] - pose[:2], axis=1) + _M_A_RAD * turn_rad
        return self._references[away_m.argmin()].view()

    @cached_property
    def _references(self) -> list[Reference]:
        visits = [v for v in _visits_at_hand(self._run, self.city) if v.source.has_keyframes]
        return list(references_of(self.city, visits)) if self.city.has_keyframes else []


def _visits_at_hand(run: Run, city: City) -> list[Visit]:
    """A map needs none of the folders of its `--visit`s, which may have gone since."""
    try:
        return run.open_visits(city)
    except CitynavError:
        return own_visits(city, run.config.hold_out)


Recogniser = ViewRecogniser | KeyframeRecogniser
