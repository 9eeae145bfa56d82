"""The descriptor and the stored views by which a run's robot finds its place."""

from dataclasses import replace

import numpy as np
import torch

from citynav.agents.mapped import CityMap
from citynav.agents.weights import DESCRIPTOR, pathway_for
from citynav.city.store import City
from citynav.errors import CitynavError
from citynav.learning.feature_store import features_file, new_descriptor
from citynav.learning.run import Run
from citynav.perception.descriptors import Descriptor
from citynav.perception.features import CityFeatures
from citynav.perception.view_map import ViewMap

_BACKBONE = "resnet18"


def check_drives_robot(run: Run) -> None:
    if not (run.config.roaming or run.weights.is_mapped):
        raise CitynavError(
            f"{run.folder} has seen its city only from the graph's nodes, so it cannot drive a real"
            " robot: train with --config mapped or --config robot"
        )


def view_map_of(run: Run, city: City) -> ViewMap:
    """A map-free agent's checkpoint holds none, so that is made from the city's cached features."""
    if run.weights.is_mapped:
        pathway = pathway_for(city, run.city_records, run.folder)
        stored = CityMap.from_tensors(run.weights.under(f"maps.{pathway}."))
        return ViewMap(city.graph, stored.table, stored.clusters)
    run, descriptor = _with_descriptor(run, city)
    features = CityFeatures.read(features_file(run, city, descriptor))
    clusters = features.centroids, features.start, features.rows
    return ViewMap(city.graph, features.table[: features.visits], clusters)


def _with_descriptor(run: Run, city: City) -> tuple[Run, Descriptor]:
    """A run with no pretrained encoder is localised as a `mapped` run in its city would be."""
    if run.weights.under(DESCRIPTOR):
        return run, run.weights.build_descriptor()
    network = run.config.network.model_copy(update={"encoder": _BACKBONE})
    run = replace(run, config=run.config.model_copy(update={"network": network, "roaming": None}))
    return run, new_descriptor(run, [city])


class Describer:
    """Turns a view `[S, S, 3]` into its descriptor `[128]`."""

    def __init__(self, run: Run, city: City, device: torch.device) -> None:
        self._descriptor, self._device = _with_descriptor(run, city)[1].to(device), device

    @torch.no_grad()
    def __call__(self, view: np.ndarray) -> np.ndarray:
        return self._descriptor(torch.tensor(view[None], device=self._device))[0].cpu().numpy()
