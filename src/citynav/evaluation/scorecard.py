"""Scoring the same episodes on the training pictures and on pictures that the agent never saw."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from citynav.city.store import City
from citynav.envs.goals import start_nodes
from citynav.envs.tasks import TaskSettings
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.drawing.animation import Format, animate
from citynav.evaluation.episodes import FILMED_STEPS, Episodes, play
from citynav.evaluation.metrics import Measures, mean_measures, measure, spread
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet
from citynav.evaluation.policies import PolicyFactory
from citynav.progress import progress_bar

Summary = dict[str, Any]


class Scored(NamedTuple):
    pictures: PictureSet
    measures: Measures
    played: Episodes
    film: list[np.ndarray]  # what the agent was shown at the start of the first episode

    @property
    def uncovered_steps(self) -> float:
        """The share of the steps that were taken where the visit has no picture."""
        visit = self.pictures.visit
        return float((~visit.covered[self.played.node]).mean()) if visit else 0.0


@dataclass(frozen=True)
class Scorecard:
    oracle: Episodes
    training: Scored
    others: list[Scored]
    within: np.ndarray | None  # bool [N], where starts and goals lay, if not everywhere

    @property
    def coverage(self) -> float:
        return 1.0 if self.within is None else float(self.within.mean())

    @property
    def unseen(self) -> list[Scored]:
        return [each for each in self.others if each.pictures.unseen]

    @property
    def headline_sets(self) -> list[Scored]:
        """The unseen sets; if there are none, the first that was asked for."""
        return self.unseen or self.others[:1] or [self.training]

    @property
    def headline(self) -> Measures:
        return _mean(self.headline_sets)

    def animate(
        self,
        city: City,
        goal_radius_m: float,
        steps: int = FILMED_STEPS,
        file_format: Format = "GIF",
    ) -> bytes:
        """The first episode on the first of the headline's sets."""
        shown = self.headline_sets[0]
        if (visit := shown.pictures.visit) and visit.source.credit not in city.credit:
            city = replace(city, credit=f"{city.credit} {visit.source.credit}".strip())
        return animate(city, goal_radius_m, shown.played, steps, shown.film, file_format)

    def summary(self) -> Summary:
        """As `eval --json` prints them."""
        if not self.others:
            return self._results([self.training])
        visits = {}
        for each in self.others:
            if (visit := each.pictures.visit) and not each.pictures.change:
                changed = [other for other in self.others if other.pictures.visit is visit]
                visits[str(visit.source.path)] = self._results([each]) | {
                    "unseen": each.pictures.unseen,
                    "coverage": visit.coverage,
                    "uncovered_steps": each.uncovered_steps,
                    "changes": self._by_change(changed),
                }
        return self._results(self.headline_sets) | {
            "unseen_sets": len(self.unseen),
            "coverage": self.coverage,
            "training_pictures": self._results([self.training]),
            "visits": visits,
            "changes": self._by_change(self.others),
        }

    def _results(self, several: Sequence[Scored]) -> Summary:
        """The mean over sets. They share their episodes, so each episode has a mean too."""
        measures = _mean(several)
        reward = np.mean([each.played.total_reward for each in several], axis=0)
        best = None if measures["oracle_goal_reward"] is None else self.oracle.total_reward
        return measures | spread({"goal_reward": reward, "oracle_goal_reward": best})

    def _by_change(self, several: Sequence[Scored]) -> dict[str, Summary]:
        names = dict.fromkeys(each.pictures.change for each in several if each.pictures.change)
        return {n: self._results([e for e in several if e.pictures.change == n]) for n in names}


def score_pictures(
    city: City,
    task: TaskSettings,
    policy: PolicyFactory,
    sets: Sequence[PictureSet],
    episodes: int,
    seed: int,
    looks: bool = True,
    best: Episodes | None = None,
    announce: Callable[[str], None] = lambda name: None,
) -> Scorecard:
    """The oracle plays once, and so does a policy that never `looks` at a view.

    `best` are the oracle's episodes, if they are known. `announce` is told each set's name.
    """
    within = scored_nodes(city, task, sets)
    best = best or play(city, task, policies.oracle(city, task), episodes, seed, within=within)

    def score_on(pictures: PictureSet, filmed: bool = True) -> Scored:
        announce(pictures.name)
        film: list[np.ndarray] = []
        played = play(
            city, task, policy, episodes, seed, pictures, within, film if filmed else None
        )
        return Scored(pictures, measure(city.graph, task, played, best), played, film)

    if looks:
        passes = progress_bar(
            [TRAINING_PICTURES, *sets], "scoring", unit=" sets", leave=False, disable=not sets
        )
        training, *others = map(score_on, passes)
        return Scorecard(best, training, others, within)
    # Played on the set that an animation would show.
    once = score_on(max(sets, key=lambda each: each.unseen, default=TRAINING_PICTURES), bool(sets))
    training, *others = (once._replace(pictures=each) for each in (TRAINING_PICTURES, *sets))
    return Scorecard(best, training, others, within)


def scored_nodes(city: City, task: TaskSettings, sets: Sequence[PictureSet]) -> np.ndarray | None:
    """Bool `[N]`: the nodes that every visit covers. None if those are all the city's."""
    visits = list(dict.fromkeys(each.visit for each in sets if each.visit))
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


def mean_summary(several: Sequence[Summary]) -> Summary:
    """The mean over cities. A visit, or any other key, counts in the cities that have it."""
    merged: Summary = {}
    for key in dict.fromkeys(key for summary in several for key in summary):
        values = [summary[key] for summary in several if key in summary]
        if len(values) == 1:
            merged[key] = values[0]
        elif key == "by_episode":  # two cities' episodes have nothing in common
            continue
        elif key == "oracle_ratio_stderr":
            known = [value for value in values if value is not None]
            merged[key] = math.hypot(*known) / len(known) if known else None
        elif isinstance(values[0], dict):
            merged[key] = mean_summary(values)
        elif key in ("unseen", "unseen_sets"):
            merged[key] = all(values) if key == "unseen" else sum(values)
        else:
            merged |= mean_measures([{key: value} for value in values])
    return merged


def _mean(several: Sequence[Scored]) -> Measures:
    return mean_measures([each.measures for each in several])
