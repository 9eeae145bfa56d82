"""What a run with a pretrained encoder has before any node starts. For `mapped` it is all."""

import time
from collections.abc import Sequence
from dataclasses import asdict

import torch

from citynav.agents.checkpoints.weights import DESCRIPTOR, Weights
from citynav.agents.policies.maps import CityMap
from citynav.city.store import City
from citynav.compat import VERSION
from citynav.envs.seeding import Stream, stream_seed
from citynav.learning.runs.feature_store import features_file, new_descriptor
from citynav.learning.runs.first_network import new_city_records, starting_point
from citynav.learning.runs.folder import Run
from citynav.learning.runs.progress import Progress
from citynav.perception.features import CityFeatures


def first_checkpoint(run: Run, cities: Sequence[City]) -> Weights:
    """Computes the cities' features too. The time that it all takes counts as the run's."""
    start_s = time.monotonic()
    weights = _maps(run, cities) if run.config.agent == "mapped" else _network(run, cities)
    spent_s = time.monotonic() - start_s
    progress = Progress(seconds=spent_s, survey_seconds=spent_s, feature_seconds=spent_s)
    weights.metadata.update(version=0, progress=asdict(progress), citynav_version=VERSION)
    return weights


def _network(run: Run, cities: Sequence[City]) -> Weights:
    torch.manual_seed(stream_seed(run.config.seed, Stream.LEARNER))
    network, city_records, head = starting_point(run, cities)
    weights = Weights.of(network, locales=[each.model_dump(mode="json") for each in city_records])
    if run.config.teacher:
        weights.put("heads.teacher.", head.state_dict())
    return weights


def _maps(run: Run, cities: Sequence[City]) -> Weights:
    config, descriptor = run.config, new_descriptor(run, cities)
    maps = [
        CityMap.of(city, config.task, CityFeatures.read(features_file(run, city, descriptor)))
        for city in cities
    ]
    metadata = {
        "agent": "mapped",
        "goal_sizes": [len(each.code_projection) for each in maps],
        "network": {"encoder": config.network.encoder},
        "board": None,
        "view": config.view.model_dump(),
        "locales": [each.model_dump(mode="json") for each in new_city_records(run, cities)],
    }
    weights = Weights({}, metadata)
    weights.put(DESCRIPTOR, descriptor.state_dict())
    for index, city_map in enumerate(maps):
        weights.put(f"maps.{index}.", city_map.tensors())
    return weights
