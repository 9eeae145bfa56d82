"""The network that a run starts from: a new one, or another run's with new pathways."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from citynav.agents.checkpoints.city_records import CityRecord, city_records_of
from citynav.agents.networks.citynav import CityNav
from citynav.city.store import City
from citynav.envs.streets import HEADING_BINS, street_exits, taken_exits
from citynav.envs.tasks.goal_codes import GoalCode
from citynav.envs.tasks.goals import goal_nodes
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.place_memory import untrained_table, view_codes
from citynav.learning.runs.feature_store import features_file, new_descriptor
from citynav.learning.runs.folder import Run, open_run
from citynav.perception.features import CityFeatures
from citynav.perception.view_memory import ViewMemory

_ADVISED_GOAL_LENGTH = 3.0  # beside a route table the code matters little, whatever its size
_GRID_GOAL_SIZE = 2
_GRID_GOAL_REACH = 56.0  # what an offset of a board's whole side is amplified to


class Start(NamedTuple):
    network: CityNav
    city_records: list[CityRecord]
    teacher_head: nn.Module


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
    head = nn.Linear(network.message_size, HEADING_BINS)
    length = _ADVISED_GOAL_LENGTH if config.network.route_table else None
    for index, (city, code) in enumerate(zip(cities, codes, strict=True), len(old_sizes)):
        if config.network.normalise:
            goals = np.flatnonzero(goal_nodes(city.graph, config.task))
            network.pathway(index).fit_whitening(torch.as_tensor(code.of(goals)), length)
        if config.teacher:
            network.pathway(index).start_forgetful()
    if board := config.gridworld:
        # Two numbers beside 256 features would go unheard until the agent had learned to stand.
        network.pathway(0).code_whitening.mul_(_GRID_GOAL_REACH / max(board.width, board.height))
    if descriptor := network.descriptor:
        stored = run.checkpoint or source
        known = stored.build_descriptor() if stored else new_descriptor(run, cities)
        descriptor.load_state_dict(known.state_dict())
        if stored:
            network.remember(stored.build_memories(), stored.build_route_tables())
        for city, code in [] if run.checkpoint else zip(cities, codes, strict=True):
            _remember(network, city, config.task, code, features_file(run, city, descriptor))
    if source:
        network.load_state_dict(source.build_network().state_dict(), strict=False)
        network.requires_grad_(False).pathways[len(old_sizes) :].requires_grad_(True)
        if taught := source.under("heads.teacher."):
            head.load_state_dict(taught)
        head.requires_grad_(False)
    return Start(network, old_records + new_city_records(run, cities), head)


def _remember(
    network: CityNav, city: City, task: TaskSettings, code: GoalCode, features_path: Path
) -> None:
    """Give it the city's memory, and an untrained route table if it takes one."""
    features, graph = CityFeatures.read(features_path), city.graph
    centroids, start, vectors = map(torch.tensor, features.indexed)
    if not network.settings.route_table:
        return network.remember([ViewMemory(centroids, start, vectors)])
    exits = taken_exits(street_exits(graph, task.forward))
    goal_codes = code.of(np.flatnonzero(goal_nodes(graph, task)))
    memory = ViewMemory(centroids, start, vectors, torch.tensor(view_codes(graph, exits, features)))
    network.remember([memory], [untrained_table(graph, exits, features, goal_codes)])


def new_city_records(run: Run, cities: Sequence[City]) -> list[CityRecord]:
    return [CityRecord.of(city, run.config.task, run.open_visits(city)) for city in cities]
