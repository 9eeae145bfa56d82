"""What a run starts from: a new network, another run's with new pathways, or a map."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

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
from citynav.envs.tasks import TaskRunner
from citynav.envs.world import HEADING_BINS
from citynav.learning.feature_store import (
    features_file,
    keyframe_map_file,
    maps_keyframes,
    new_descriptor,
)
from citynav.learning.run import Progress, Run, open_run
from citynav.perception.features import CityFeatures
from citynav.perception.retrieval import ViewMemory

_GRID_GOAL_SIZE = 2
_GRID_GOAL_REACH = 56.0  # what an offset of a board's whole side is amplified to


def starting_point(
    run: Run, cities: Sequence[City]
) -> tuple[CityNav, list[CityRecord], nn.ModuleDict]:
    """A seeded network, the record of each pathway's city, and the head that the cities share.

    That head predicts directions from the bottleneck, and is named `teacher` or `direction` after
    the losses that use it. What a transfer inherits is frozen. Once it has a checkpoint, a
    transfer needs its source no more.
    """
    config = run.config
    torch.manual_seed(stream_seed(config.seed, Stream.LEARNER))
    source, old_records, old_sizes = None, [], []
    if config.transfer_from:
        source = run.checkpoint or open_run(config.transfer_from).weights
        old = slice(-len(cities) if run.checkpoint else None)
        old_records, old_sizes = city_records_of(source)[old], source.metadata["goal_sizes"][old]
    codes = [TaskRunner(city, config.task).goal_code for city in cities]
    sizes = [code.size for code in codes] or [_GRID_GOAL_SIZE]
    network = CityNav(old_sizes + sizes, config.network, config.gridworld, config.view)
    head = nn.Linear(network.message_size, HEADING_BINS * (1 if config.teacher else 2))
    head_name = "teacher" if config.teacher else "direction"
    for index, (city, code) in enumerate(zip(cities, codes, strict=True), len(old_sizes)):
        if config.network.normalise:
            goals = np.flatnonzero(goal_nodes(city.graph, config.task))
            network.pathway(index).fit_whitening(torch.as_tensor(code.of(goals)))
        if config.teacher or config.auxiliary:
            network.pathway(index).start_forgetful()
    if config.auxiliary:
        network.policy.weight.data.mul_(0.1)  # so that it starts by trying every action
    if board := config.gridworld:
        # Unamplified, two numbers beside 256 features would take too long to be learned from.
        network.pathway(0).code_whitening.mul_(_GRID_GOAL_REACH / max(board.width, board.height))
    if descriptor := network.descriptor:
        stored = run.checkpoint or source
        known = stored.build_descriptor() if stored else new_descriptor(run, cities)
        descriptor.load_state_dict(known.state_dict())
        if stored:
            stored.add_memories_to(network)
        for city in cities if config.network.retrieval and not run.checkpoint else []:
            features = CityFeatures.read(features_file(run, city, descriptor))
            network.remember([ViewMemory(*map(torch.tensor, features.indexed))])
    if source:
        network.load_state_dict(source.build_network().state_dict(), strict=False)
        network.requires_grad_(False).pathways[len(old_sizes) :].requires_grad_(True)
        if learned := source.under(f"heads.{head_name}."):
            head.load_state_dict(learned)
        head.requires_grad_(False)
    heads = nn.ModuleDict({head_name: head} if config.teacher or config.auxiliary else {})
    return network, old_records + _new_records(run, cities), heads


def stamped(weights: Weights, run: Run, records: Sequence[CityRecord], done: Progress) -> Weights:
    """The weights, with the metadata that make them a checkpoint of the run."""
    metadata = {
        "version": done.updates,
        "method": run.config.method,
        "progress": asdict(done),
        "citynav_version": VERSION,
        "locales": [record.model_dump(mode="json") for record in records],
    }
    return Weights(weights.tensors, weights.metadata | metadata)


def first_checkpoint(run: Run, cities: Sequence[City]) -> tuple[Weights, dict[Path, bytes]]:
    """A pretrained run's checkpoint, and its maps of keyframes by path. This computes features."""
    start_s, keyframe_maps = time.monotonic(), {}
    if run.config.method == "mapped":
        for city in (each for each in cities if maps_keyframes(run, each)):
            contents = keyframe_map_file(run, city).read_bytes()
            keyframe_maps[run.places_file(city.fingerprint)] = contents
        weights, records = _maps(run, cities), _new_records(run, cities)
    else:
        network, records, heads = starting_point(run, cities)
        weights = Weights.of(network)
        weights.put("heads.", heads.state_dict())
    progress = Progress(feature_seconds=time.monotonic() - start_s)
    return stamped(weights, run, records, progress), keyframe_maps


def _new_records(run: Run, cities: Sequence[City]) -> list[CityRecord]:
    return [CityRecord.of(city, run.config.task, run.open_visits(city)) for city in cities]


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
    }
    weights = Weights({}, metadata)
    weights.put(DESCRIPTOR, descriptor.state_dict())
    for index, city_map in enumerate(maps):
        weights.put(f"maps.{index}.", city_map.tensors())
    return weights
