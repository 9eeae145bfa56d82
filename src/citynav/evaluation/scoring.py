"""Scoring a run, a baseline or a user's policy, as `citynav eval` and `citynav.evaluate` do."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator
from typing_extensions import Self

from citynav.agents.baselines import solvable
from citynav.agents.devices import DeviceName, pick_device
from citynav.city.store import City, open_city
from citynav.envs.goals import start_nodes
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import EVERYONE
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.animation import Format, animate, animate_grid
from citynav.evaluation.episodes import (
    AGENTS_AT_ONCE,
    FILMED_STEPS,
    Episodes,
    Measures,
    mean_measures,
    measure,
    play,
    spread,
)
from citynav.evaluation.grid import score_grid
from citynav.evaluation.pictures import TRAINING_PICTURES, PictureSet, picture_sets, visits_by_city
from citynav.evaluation.policies import Policy, PolicyFactory, UserPolicy, trained_agents
from citynav.evaluation.probes import probe
from citynav.learning.config import Layer, RunConfig, config_layer, merge
from citynav.learning.run import Run
from citynav.progress import progress_bar
from citynav.settings import Settings, validate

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


BASELINES = ("oracle", "heuristic")
_RULES = ("task", "view", "gridworld", "world")


class ScoringOptions(Settings):
    cities: tuple[Path, ...] = ()
    visits: tuple[Path, ...] = ()
    changes: tuple[str, ...] = ()
    episodes: int = Field(default=64, ge=1, le=10_000)
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: DeviceName = "auto"
    goals: Literal["all", "held-out", "held_out", "training"] = "all"
    probes: bool = False
    animation: Path | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        gif = self.animation
        if gif and (gif.suffix.lower() != ".gif" or not gif.parent.is_dir()):
            raise ValueError(f"--animation {gif}: give a .gif in a folder that exists")
        return self


class Scores(NamedTuple):
    summary: Summary  # as `eval --json` prints it
    animate: Callable[[], bytes]


def score_run(run: Run, options: ScoringOptions) -> Scores:
    device, episodes, seed = pick_device(options.device), options.episodes, options.seed
    if board := run.config.gridworld:
        policy = policies.trained(run.weights, device)
        steps = run.config.world.episode_steps
        return _on_board(f"{run.folder} learned", board, steps, policy, options)

    agents, by_city = trained_agents(run, device, options.cities), {}
    if options.probes and agents[0].is_mapped:
        raise CitynavError(f"{run.folder} is a mapped agent: it has no goal LSTM for --probes")
    visits = visits_by_city([agent.city for agent in agents], options.visits)
    for agent, own in zip(agents, visits, strict=True):
        if options.visits and not own:
            print(f"{agent.city.path} is left out: no visit covers it", file=sys.stderr)
            continue
        tested = agent.with_goals(options.goals.replace("-", "_"))
        city, task, policy = tested.city, tested.task, tested.policy()
        sets = picture_sets(own, options.changes, tested.seen)
        scorecard = score_pictures(city, task, policy, sets, episodes, seed)
        summary = by_city[str(city.path)] = scorecard.summary()
        if options.probes:
            summary.get("training_pictures", summary).update(probe(tested, seed).errors)
    summary = mean_summary(list(by_city.values()))
    if len(by_city) > 1:
        summary |= {"cities": by_city}
    summary |= {"episodes": episodes}
    return Scores(summary, lambda: scorecard.animate(city, task.goal_radius_m))


def score_policy(
    policy: Policy | str,
    options: ScoringOptions,
    config: str | None = None,
    asked: Layer | None = None,
    batched: bool = False,
) -> Scores:
    """One of the `BASELINES` or a user's own, under the rules of a `config` and what is `asked`."""
    name = f"the {policy}" if isinstance(policy, str) else "a policy"
    rules = _rules(config, asked or {})
    if options.probes or (options.goals != "all" and rules.task.held_out == "none"):
        raise CitynavError(f"--goals and --probes are for a trained run, not {name}")
    make: policies.PolicyFactory = UserPolicy(policy, batched, EVERYONE)
    if board := rules.gridworld:
        steps = rules.world.episode_steps
        if policy == "oracle" and not solvable(board, min(options.episodes, AGENTS_AT_ONCE), steps):
            raise CitynavError("this board has no oracle: it is too large, or has random obstacles")
        if isinstance(policy, str):
            make = policies.grid_oracle(steps) if policy == "oracle" else policies.at_random
        return _on_board("this is", board, steps, make, options)

    if len(options.cities) != 1:
        raise CitynavError(f"{name} needs a --city, and takes only one")
    city = open_city(options.cities[0], rules.view)
    task = rules.task.model_copy(update={"goals": options.goals.replace("-", "_")})
    if isinstance(policy, str):
        make = policies.oracle(city, task) if policy == "oracle" else policies.heuristic(city)
    [visits] = visits_by_city([city], options.visits)
    sets, looks = (
        picture_sets(visits, options.changes, {city.fingerprint}),
        isinstance(make, UserPolicy),
    )
    scorecard = score_pictures(city, task, make, sets, options.episodes, options.seed, looks)
    summary = scorecard.summary() | {"episodes": options.episodes}
    return Scores(summary, lambda: scorecard.animate(city, task.goal_radius_m))


def _rules(config: str | None, asked: Layer) -> RunConfig:
    if idle := asked.keys() - set(_RULES):
        raise CitynavError(
            f"{min(idle)} does not bear on a score: those that do are {', '.join(_RULES)}"
        )
    layer = merge(
        config_layer(config or ("gridworld" if "gridworld" in asked else "unguided")), asked
    )
    if "world" in asked and not layer.get("gridworld"):
        raise CitynavError(
            "in a city every episode that is scored has 1,000 steps: leave world out"
        )
    return validate(
        RunConfig, merge(layer, {"cities": [] if layer.get("gridworld") else ["any"], "steps": 1})
    )


def _on_board(
    subject: str, board: Board, steps: int, policy: policies.PolicyFactory, options: ScoringOptions
) -> Scores:
    if options.cities or options.goals != "all" or options.probes:
        raise CitynavError(f"{subject} GridWorld: it takes no --city, --goals or --probes")
    if options.visits or options.changes:
        raise CitynavError(
            f"{subject} GridWorld, which has no camera: it takes no --visit or --change"
        )
    measures, rewards = score_grid(board, steps, policy, options.episodes, options.seed)
    summary: Summary = measures | spread(rewards) | {"episodes": options.episodes}
    return Scores(summary, lambda: animate_grid(board, steps, policy, options.seed))
