"""The descriptor and the stored views by which a run's robot finds its place."""

import numpy as np
import torch

from citynav.agents.checkpoints.city_records import pathway_for
from citynav.agents.checkpoints.weights import DESCRIPTOR
from citynav.agents.policies.maps import CityMap
from citynav.city.store import City
from citynav.errors import CitynavError
from citynav.learning.runs.feature_store import features_file
from citynav.learning.runs.folder import Run
from citynav.perception.features import CityFeatures
from citynav.perception.view_map import ViewMap


def has_view_map(run: Run) -> bool:
    return bool(run.weights.under(DESCRIPTOR))


def view_map_of(run: Run, city: City) -> ViewMap:
    """A map-free agent's checkpoint holds none, so that is made from the city's cached features."""
    if not has_view_map(run):
        raise CitynavError(
            f"{run.folder} has no pretrained encoder, and so cannot tell its place from a picture:"
            " train with --config mapped or --config robot"
        )
    if run.weights.is_mapped:
        pathway = pathway_for(city, run.city_records, run.folder)
        stored = CityMap.from_tensors(run.weights.under(f"maps.{pathway}."))
        return ViewMap(city.graph, stored.table, stored.clusters)
    features = CityFeatures.read(features_file(run, city))
    clusters = features.centroids, features.start, features.rows
    return ViewMap(city.graph, features.table[: features.visits], clusters)


class Describer:
    """Turns a view `[S, S, 3]` into its descriptor `[128]`."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self._descriptor, self._device = run.weights.build_descriptor().to(device), device

    @torch.no_grad()
    def __call__(self, view: np.ndarray) -> np.ndarray:
        return self._descriptor(torch.tensor(view[None], device=self._device))[0].cpu().numpy()
