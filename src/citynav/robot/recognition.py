"""The place database and the descriptor by which a robot recognises its views and photographs."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from citynav.agents.checkpoint import MAX_CHECKPOINT_MB, check_checksum, read_header
from citynav.agents.mapped import CityMap
from citynav.agents.weights import DESCRIPTOR, Weights, pathway_for
from citynav.city.cameras.patches import MOST_COLUMNS, MOST_ROWS, PATCH_PX, rectified
from citynav.city.cameras.pictures import is_two_to_one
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
from citynav.robot.camera import CameraSettings, cut_view, photograph_of

_BACKBONE = "resnet18"
_M_PER_RAD = 20.0  # the distance that a radian counts as, in choosing a picture to show
ENOUGH_WIDTH_PX = 1024
_FIELDS_DEG, _SPHERE_VIEWS = (45, 55, 65, 75, 90, 105), 8
_KEYFRAME_STRIDE = 2  # verification allows for a zoom and a turn, so fewer views do
# A photograph's least score, and its least margin over all places beyond each distance in metres.
# Near places need less, since a longer lens shows the same from a few nodes back.
_BY_VIEWS, _BY_KEYFRAMES = (0.5, {15.0: 0.04, 40.0: 0.08}), (0.8, {15.0: 0.04, 40.0: 0.45})


def recogniser_of(run: Run, city: City, device: torch.device) -> "Recogniser":
    """Builds a run's recogniser, from its own map if it is mapped, and else from a cached one."""
    pathway = pathway_for(city, run.city_records, run.folder)
    if (own := run.places_file(run.city_records[pathway].fingerprint)).exists():
        return KeyframeRecogniser(run, city, device, own)
    if maps_keyframes(run, city):
        return KeyframeRecogniser(run, city, device, keyframe_map_file(run, city))
    return ViewRecogniser(run, city, device, pathway)


class ViewRecogniser:
    """Recognises places by the agent's own views from the city's nodes."""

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
        """The map's picture that is nearest to a `pose` `[3]`."""
        node = np.array([self.city.graph.distances_m(pose[:2]).argmin()])
        at = node, bearing_deg_from_yaw(pose[2:])
        layers: list[City | Visit] = [self.city, *_visits_at_hand(self._run, self.city)]
        return next((each.views(*at)[0] for each in layers if each.has_seen(*at)[0]), None)


class KeyframeRecogniser:
    """Recognises rectified views by a recorded city's keyframes, whose map is at `path`."""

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
        return self._model(check_rectified(view))

    def reference_view(self, pose: np.ndarray) -> np.ndarray | None:
        """The map's picture that is nearest to a `pose` `[3]`."""
        if not self._references:
            return None
        poses = np.array([each.pose for each in self._references])
        turn_rad = abs(np.angle(np.exp(1j * (poses[:, 2] - pose[2]))))
        away_m = np.linalg.norm(poses[:, :2] - pose[:2], axis=1) + _M_PER_RAD * turn_rad
        return self._references[away_m.argmin()].view()

    @cached_property
    def _references(self) -> list[Reference]:
        visits = [v for v in _visits_at_hand(self._run, self.city) if v.source.has_keyframes]
        return list(references_of(self.city, visits)) if self.city.has_keyframes else []


def check_rectified(view: np.ndarray) -> np.ndarray:
    sides = zip(view.shape[:2], KeyframeRecogniser.view_shape, strict=False)
    if view.shape[2:] != (3,) or any(
        side % PATCH_PX or not 0 < side <= most for side, most in sides
    ):
        raise CitynavError(
            f"a rectified view is {view.shape}, and must be whole patches of {PATCH_PX} pixels"
            f" up to {KeyframeRecogniser.view_shape}"
        )
    return view


def _visits_at_hand(run: Run, city: City) -> list[Visit]:
    """The run's visits, or only the city's own if a `--visit` folder has gone since."""
    try:
        return run.open_visits(city)
    except CitynavError:
        return own_visits(city, run.config.hold_out)


Recogniser = ViewRecogniser | KeyframeRecogniser


def node_shown(rgb: np.ndarray, recogniser: Recogniser) -> int:
    """The node from which a photograph `[H, W, 3]` was taken. Its lens need not be known."""
    cameras = [CameraSettings(projection="pinhole", field_of_view_deg=deg) for deg in _FIELDS_DEG]
    if is_two_to_one(rgb.shape[1], rgb.shape[0]):
        cameras += [
            CameraSettings(projection="equirectangular", forward_deg=360 * k / _SPHERE_VIEWS)
            for k in range(_SPHERE_VIEWS)
        ]
    database, city = recogniser.database, recogniser.city
    if isinstance(recogniser, KeyframeRecogniser):
        views = [rectified(*photograph_of(rgb, each)) for each in cameras[1::_KEYFRAME_STRIDE]]
        least_score, least_margins = _BY_KEYFRAMES
    else:
        views = [cut_view(rgb, each, None, city.view).view for each in cameras]
        least_score, least_margins = _BY_VIEWS
    found = [database.observe(recogniser.describe(each)) for each in views if each is not None]
    if not any((each.scores >= least_score).any() for each in found):
        raise CitynavError("the photograph looks like no place in the trained city")
    scores = np.concatenate([each.scores for each in found])
    places_m = np.concatenate([each.poses[:, :2] for each in found])
    away_m = np.linalg.norm(places_m - places_m[scores.argmax()], axis=1)
    unlisted = max(each.usual for each in found)  # the most that a place not retrieved may score
    for beyond_m, margin in least_margins.items():
        if scores.max() - scores[away_m > beyond_m].max(initial=unlisted) < margin:
            raise CitynavError("the photograph looks no more like one place than like another")
    return int(city.graph.distances_m(places_m[scores.argmax()]).argmin())
