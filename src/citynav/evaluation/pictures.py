"""The sets of pictures that an agent can be scored on, and a simulation that shows one."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from citynav.city.store import City
from citynav.city.visits import Visit, open_visit
from citynav.envs.goals import start_nodes
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import EVERYONE, WorldSettings
from citynav.errors import CitynavError
from citynav.perception.changes import BLANK, ViewChanger, expand_changes


class PictureSet(NamedTuple):
    """A visit's pictures or the city's own, with or without a change to the views."""

    visit: Visit | None = None
    change: str | None = None
    unseen: bool = False

    @property
    def name(self) -> str:
        parts = [str(self.visit.source.path) if self.visit else None, self.change]
        return " + ".join(part for part in parts if part) or "training pictures"


TRAINING_PICTURES = PictureSet()


def picture_sets(
    visits: Sequence[Visit], changes: Sequence[str], seen: Collection[str]
) -> list[PictureSet]:
    """List each visit as it is and with each change; with no visit, the city's changed views.

    `seen` holds the fingerprints of the pictures that the agent trained on.
    """
    names, sets = expand_changes(changes), []
    sources: Sequence[Visit | None] = visits or [None]
    for visit in sources:
        if visit:
            sets.append(PictureSet(visit, unseen=visit.source.fingerprints.isdisjoint(seen)))
        sets += [PictureSet(visit, name, unseen=True) for name in names if name != BLANK]
    return [*sets, PictureSet(change=BLANK)] if BLANK in names else sets


def visits_by_city(cities: Sequence[City], folders: Sequence[Path]) -> list[list[Visit]]:
    """For each city, the visits that cover some of it. A visit that covers none is refused."""
    found: list[list[Visit]] = [[] for _ in cities]
    for folder in {folder.resolve(): folder for folder in folders}.values():
        refusals = []
        for city, visits in zip(cities, found, strict=True):
            try:
                visits.append(open_visit(city, folder))
            except CitynavError as refusal:
                refusals.append(str(refusal))
        if len(refusals) == len(cities):
            raise CitynavError("; ".join(dict.fromkeys(refusals)))
    return found


def covered_nodes(city: City, task: TaskSettings, visits: Sequence[Visit]) -> np.ndarray | None:
    """Bool `[N]`: the nodes that every visit covers. None if those are all the city's."""
    if all(visit.covered.all() for visit in visits):
        return None
    start_nodes(city, task)  # a city that is too small itself is not the visits' fault
    within = np.logical_and.reduce([visit.covered for visit in visits])
    try:
        start_nodes(city, task, within)
    except CitynavError as error:
        names = " and ".join(str(visit.source.path) for visit in visits)
        verb, advice = ("share", "; score them one at a time") if visits[1:] else ("covers", "")
        raise CitynavError(
            f"{names} {verb} {within.mean():.0%} of {city.path}, too little to score on: the goals"
            f" there must span twice the goal radius of {task.goal_radius_m:g} m{advice}"
        ) from error
    return within


class ShownSimulation(Simulation):
    """A simulation that shows `pictures`. It draws each step's random changes only once."""

    def __init__(
        self,
        city: City,
        world: WorldSettings,
        task: TaskSettings,
        seed: int,
        pictures: PictureSet,
        within: np.ndarray | None,
    ) -> None:
        self._change = pictures.change
        super().__init__(city, world, task, seed, visit=pictures.visit, within=within)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        name, agents = self._change, len(self.poses.node)
        field_deg = self.city.view.field_of_view_deg
        self._changer = ViewChanger(name, agents, seed, field_deg) if name else None
        self._views: np.ndarray | None = None

    def step(self, actions: np.ndarray) -> None:
        super().step(actions)
        self._views = None

    def views(self, agents: slice = EVERYONE) -> np.ndarray:
        """The agents' views. Ask for the same `agents` throughout an episode."""
        if self._views is None:
            self._views, poses = super().views(agents), self.poses
            if self._changer:
                self._views = self._changer(self._views, poses.bearing_deg, poses.first, agents)
        return self._views
