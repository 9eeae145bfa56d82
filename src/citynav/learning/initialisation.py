"""What a run starts from: a new network, another run's with new pathways, or a map."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from citynav.agents.mapped import CityMap
from citynav.agents.network import CityNav
from citynav.agents.weights import DESCRIPTOR, CityRecord, Weights, city_records_of
from citynav.city.store import City
from citynav.compat import VERSION
from citynav.envs.goals import goal_nodes
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.streets import HEADING_BINS
from citynav.envs.tasks import TaskRunner
from citynav.learning.config import RunConfig
from citynav.learning.feature_store import features_file, new_descriptor
from citynav.learning.run import Progress, Run, open_run
from citynav.perception.features import CityFeatures
from citynav.perception.retrieval import ViewMemory

_GRID_GOAL_SIZE = 2
_GRID_GOAL_REACH = 56.0  # what an offset of a board's whole side is amplified to


class Start(NamedTuple):
    network: CityNav
    city_records: list[CityRecord]
    direction_head: nn.Module  # reads directions from the message of any city's pathway


def direction_head_name(config: RunConfig) -> str:
    """In a checkpoint. A teacher's and the auxiliary losses' read different things."""
    return "teacher" if config.teacher else "direction"


def starting_point(run: Run, cities: Sequence[City]) -> Start:
    """What is inherited is frozen. A resumed run holds it already, and needs its source no more."""
    config = run.config
    source, old_records, old_sizes = None, [], []
    if config.transfer_from:
        source = run.checkpoint or open_run(config.transfer_from).weights
        old = slice(-len(cities) if run.checkpoint else None)
        old_records, old_sizes = city_records_of(source)[old], source.metadata["goal_sizes"][old]
    codes = [TaskRunner(city, config.task).goal_code for city in cities]
    sizes = [code.size for code in codes] or [_GRID_GOAL_SIZE]
    network = CityNav(old_sizes + sizes, config.network, config.gridworld, config.view)
    head = nn.Linear(network.message_size, HEADING_BINS * (1 if config.teacher else 2))
    for index, (city, code) in enumerate(zip(cities, codes, strict=True), len(old_sizes)):
        if config.network.normalise:
            goals = np.flatnonzero(goal_nodes(city.graph, config.task))
            network.pathway(index).fit_whitening(torch.as_tensor(code.of(goals)))
        if config.teacher or config.auxiliary:
            network.pathway(index).start_forgetful()
    if config.auxiliary:
        network.policy.weight.data.mul_(0.1)  # so that it starts by trying every action
    if board := config.gridworld:
        # Two numbers beside 256 features would go unheard until the agent had learned to stand.
        network.pathway(0).code_whitening.mul_(_GRID_GOAL_REACH / max(board.width, board.height))
    if descriptor := network.descriptor:
        stored = run.checkpoint or source
        known = stored.build_descriptor() if stored else new_descriptor(run, cities)
        descriptor.load_state_dict(known.state_dict())
        if stored:
            network.remember(stored.build_memories(), stored.build_route_tables())
        for city in cities if config.network.retrieval and not run.checkpoint else []:
            features = CityFeatures.read(features_file(run, city, descriptor))
            network.remember([ViewMemory(*map(torch.tensor, features.indexed))])
    if source:
        network.load_state_dict(source.build_network().state_dict(), strict=False)
        network.requires_grad_(False).pathways[len(old_sizes) :].requires_grad_(True)
        if learned := source.under(f"heads.{direction_head_name(config)}."):
            head.load_state_dict(learned)
        head.requires_grad_(False)
    return Start(network, old_records + new_city_records(run, cities), head)


def new_city_records(run: Run, cities: Sequence[City]) -> list[CityRecord]:
    return [CityRecord.of(city, run.config.task, run.open_visits(city)) for city in cities]


def first_checkpoint(run: Run, cities: Sequence[City], spent_s: float) -> Weights:
    """Computes the cities' features too. Their time counts on from `spent_s`."""
    start_s = time.monotonic() - spent_s
    weights = _maps(run, cities) if run.config.method == "mapped" else _network(run, cities)
    progress = Progress(feature_seconds=time.monotonic() - start_s)
    weights.metadata.update(
        version=0, method=run.config.method, progress=asdict(progress), citynav_version=VERSION
    )
    return weights


def _network(run: Run, cities: Sequence[City]) -> Weights:
    torch.manual_seed(stream_seed(run.config.seed, Stream.LEARNER))
    network, city_records, head = starting_point(run, cities)
    weights = Weights.of(network, locales=[each.model_dump(mode="json") for each in city_records])
    if run.config.teacher or run.config.auxiliary:
        weights.put(f"heads.{direction_head_name(run.config)}.", head.state_dict())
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
