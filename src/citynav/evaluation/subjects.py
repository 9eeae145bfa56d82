"""A trained agent in one of the worlds that it knows, ready to be examined."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from citynav.agents.network import Outputs
from citynav.agents.weights import Weights, city_records_of, pathway_for, seen_fingerprints
from citynav.city.store import City, open_city
from citynav.envs.goals import goal_code
from citynav.envs.tasks import TaskSettings
from citynav.errors import CitynavError
from citynav.evaluation.policies import PolicyFactory, trained
from citynav.learning.run import Run


@dataclass(frozen=True)
class TrainedAgent:
    weights: Weights
    device: torch.device
    pathway: int
    city: City
    task: TaskSettings  # as in training, but with goals anywhere

    @property
    def is_mapped(self) -> bool:
        """A Bayes filter and a planner: it has no network to probe, no value and no curve."""
        return self.weights.is_mapped

    @property
    def seen(self) -> frozenset[str]:
        """The fingerprints of the cities and visits that it trained on."""
        return seen_fingerprints(city_records_of(self.weights))

    def policy(self, watch: Callable[[Outputs], object] | None = None) -> PolicyFactory:
        return trained(self.weights, self.device, self.pathway, watch)

    def with_goals(self, goals: str) -> "TrainedAgent":
        if self.task.held_out == "none" and goals != "all":
            raise CitynavError(f"{self.city.path} was learned without task.held_out")
        return replace(self, task=self.task.model_copy(update={"goals": goals}))


def trained_agents(
    run: Run, device: torch.device, folders: tuple[Path, ...] = ()
) -> list[TrainedAgent]:
    """The run's agent in the cities of `folders`, or else in each city that the run trained in."""
    found, city_records = [], run.city_records
    for folder in folders or map(Path, run.config.cities):
        city = run.open_city(folder)
        pathway = pathway_for(city, city_records, run.folder)
        task, goal_size = city_records[pathway].task, run.weights.metadata["goal_sizes"][pathway]
        if task.kind == "courier" and goal_code(city, task).size != goal_size:
            raise CitynavError(
                f"{run.folder}: the goal code of its checkpoint does not fit {city.path}"
            )
        agent = TrainedAgent(run.weights, device, pathway, city, task)
        found.append(agent.with_goals("all"))
    return found


def one_trained_agent(run: Run, device: torch.device, folder: Path | None) -> TrainedAgent:
    *others, agent = trained_agents(run, device, (folder,) if folder else ())
    if others:
        raise CitynavError(f"{run.folder} trained in several cities: choose one with --city")
    return agent


def city_folders_of(run: Run, moved: tuple[Path, ...]) -> tuple[Path, ...]:
    """The folders of the cities that the run trained in, looking first among `moved`."""
    by_fingerprint = {each: folder for folder in moved for each in open_city(folder).fingerprints}
    pairs = zip(run.city_records[-run.config.worlds :], run.config.cities, strict=True)
    return tuple(by_fingerprint.get(known.fingerprint, Path(folder)) for known, folder in pairs)
