"""Scoring a run, a baseline or a user's policy, as `citynav eval` and `citynav.evaluate` do."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator
from typing_extensions import Self

from citynav.agents.baselines import solvable
from citynav.agents.devices import DeviceName, pick_device
from citynav.city.store import City, open_city
from citynav.city.visits import Visit
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.episodes import (
    AGENTS_AT_ONCE,
    FILMED_STEPS,
    BoardEpisodes,
    Episodes,
    Measures,
    measure,
    play,
    play_board,
    spread,
)
from citynav.evaluation.pictures import (
    TRAINING_PICTURES,
    PictureSet,
    covered_nodes,
    picture_sets,
    visits_by_city,
)
from citynav.evaluation.policies import Policy, PolicyFactory, UserPolicy, trained_agents
from citynav.evaluation.probes import probe
from citynav.evaluation.sketches import Format, animate, animate_grid
from citynav.learning.config import Layer, RunConfig, config_layer, merge
from citynav.learning.run import Run
from citynav.progress import progress_bar
from citynav.settings import Settings, validate

BASELINES = ("oracle", "heuristic")
_MAX_BOARD_STEPS = 100_000
_RULES = ("task", "view", "gridworld", "world")  # the settings that bear on a score

Summary = dict[str, Any]
"""What `eval --json` prints, or a part of it."""


class Scored(NamedTuple):
    """A policy's episodes on one set of pictures."""

    pictures: PictureSet
    measures: Measures
    played: Episodes
    film: list[np.ndarray]  # the views at the start of the first episode

    @property
    def uncovered_steps(self) -> float:
        """The share of the steps that were taken where the visit has no picture."""
        visit = self.pictures.visit
        return float((~visit.covered[self.played.node]).mean()) if visit else 0.0


class CityScorer:
    """Scores any number of policies on the same episodes, in the streets that all `visits` cover.

    The oracle and the heuristic play at most once.
    """

    def __init__(
        self, city: City, task: TaskSettings, episodes: int, seed: int, visits: Sequence[Visit] = ()
    ) -> None:
        self.city, self.task, self.within = city, task, covered_nodes(city, task, visits)
        self.coverage = 1.0 if self.within is None else float(self.within.mean())
        self._play = partial(play, city, task, episodes=episodes, seed=seed, within=self.within)

    @cached_property
    def oracle(self) -> Episodes:
        return self._play(policies.oracle(self.city, self.task))

    @cached_property
    def baselines(self) -> dict[str, Measures]:
        return {
            "oracle": measure(self.city.graph, self.task, self.oracle, self.oracle),
            "heuristic": self.score(policies.heuristic(self.city)).measures,
        }

    def score(
        self, policy: PolicyFactory, pictures: PictureSet = TRAINING_PICTURES, filmed: bool = False
    ) -> Scored:
        film: list[np.ndarray] = []
        played = self._play(policy, pictures=pictures, film=film if filmed else None)
        measures = measure(self.city.graph, self.task, played, self.oracle)
        return Scored(pictures, measures, played, film)

    def scorecard(
        self,
        policy: PolicyFactory,
        sets: Sequence[PictureSet],
        announce: Callable[[str], None] = lambda name: None,
    ) -> "Scorecard":
        """Score on the training pictures and on each set, whose names go to `announce`."""
        passes, scored = [TRAINING_PICTURES, *sets], []
        for each in progress_bar(passes, "scoring", unit=" sets", leave=False, disable=not sets):
            announce(each.name)
            scored.append(self.score(policy, each, filmed=True))
        return Scorecard(self, scored[0], scored[1:])

    def blind_scorecard(self, policy: PolicyFactory, sets: Sequence[PictureSet]) -> "Scorecard":
        """Score a policy that ignores the views. It plays once, on the set that is animated."""
        shown = max(sets, key=lambda each: each.unseen, default=TRAINING_PICTURES)
        once = self.score(policy, shown, filmed=bool(sets))
        training, *others = (once._replace(pictures=each) for each in (TRAINING_PICTURES, *sets))
        return Scorecard(self, training, others)

    def summary(self, several: Sequence[Scored]) -> Summary:
        """The mean over sets of pictures. They share their episodes, so each has a mean too."""
        measures = mean_summary([each.measures for each in several])
        reward = np.mean([each.played.total_reward for each in several], axis=0)
        best = None if measures["oracle_goal_reward"] is None else self.oracle.total_reward
        return measures | spread({"goal_reward": reward, "oracle_goal_reward": best})


class Scorecard(NamedTuple):
    """One policy's scores on the training pictures and on the other sets that were asked for."""

    scorer: CityScorer
    training: Scored
    others: list[Scored]

    @property
    def unseen(self) -> list[Scored]:
        return [each for each in self.others if each.pictures.unseen]

    @property
    def headline_sets(self) -> list[Scored]:
        """The sets behind the main score: the unseen ones, or else the first that was asked for."""
        return self.unseen or self.others[:1] or [self.training]

    def summary(self) -> Summary:
        mean = self.scorer.summary
        if not self.others:
            return mean([self.training])
        visits = {}
        for each in self.others:
            if (visit := each.pictures.visit) and not each.pictures.change:
                changed = [other for other in self.others if other.pictures.visit is visit]
                visits[str(visit.source.path)] = mean([each]) | {
                    "unseen": each.pictures.unseen,
                    "coverage": visit.coverage,
                    "uncovered_steps": each.uncovered_steps,
                    "changes": self._by_change(changed),
                }
        return mean(self.headline_sets) | {
            "unseen_sets": len(self.unseen),
            "coverage": self.scorer.coverage,
            "training_pictures": mean([self.training]),
            "visits": visits,
            "changes": self._by_change(self.others),
        }

    def animate(self, steps: int = FILMED_STEPS, file_format: Format = "GIF") -> bytes:
        """Animate the start of the first episode, on the first of the `headline_sets`."""
        city, radius_m = self.scorer.city, self.scorer.task.goal_radius_m
        shown = self.headline_sets[0]
        if (visit := shown.pictures.visit) and visit.source.credit not in city.credit:
            city = replace(city, credit=f"{city.credit} {visit.source.credit}".strip())
        return animate(city, radius_m, shown.played, steps, shown.film, file_format)

    def _by_change(self, several: Sequence[Scored]) -> dict[str, Summary]:
        names = dict.fromkeys(each.pictures.change for each in several if each.pictures.change)
        mean = self.scorer.summary
        return {n: mean([each for each in several if each.pictures.change == n]) for n in names}


@dataclass(frozen=True)
class BoardScorer:
    """Scores any number of policies on the same episodes of GridWorld."""

    board: Board
    episode_steps: int
    episodes: int
    seed: int

    @cached_property
    def oracle(self) -> BoardEpisodes | None:
        """The oracle's episodes, or None if the board is too large or has random obstacles."""
        if not solvable(self.board, min(self.episodes, AGENTS_AT_ONCE), self.episode_steps):
            return None
        return self._play(policies.grid_oracle(self.episode_steps))

    @cached_property
    def baselines(self) -> dict[str, Measures]:
        played = {"oracle": self.oracle, "random": self._play(policies.at_random)}
        return {name: self._measure(each)[0] for name, each in played.items() if each}

    def score(self, policy: PolicyFactory) -> tuple[Measures, Summary]:
        """The measures, and their spread over the episodes."""
        return self._measure(self._play(policy))

    def _play(self, policy: PolicyFactory) -> BoardEpisodes:
        if (steps := self.episode_steps) > _MAX_BOARD_STEPS:
            raise CitynavError(
                f"world.episode_steps is {steps:,}: at most {_MAX_BOARD_STEPS:,} can be scored"
            )
        return play_board(self.board, steps, policy, self.episodes, self.seed)

    def _measure(self, played: BoardEpisodes) -> tuple[Measures, Summary]:
        best, at_goal = self.oracle, self.board.rewards.goal
        rewards = {
            "return": played.reward,
            "oracle_return": best.reward if best else None,
            "goal_reward": played.arrived * at_goal,
            "oracle_goal_reward": best.arrived * at_goal if best else None,
        }
        means = {name: None if r is None else float(r.mean()) for name, r in rewards.items()}
        earned, most = means["goal_reward"] or 0.0, means["oracle_goal_reward"]
        half_trips = played.half_trip_steps[played.half_trip_steps > 0]
        measures = means | {
            "oracle_ratio": earned / most if most else None,
            "steps": float(played.steps.mean()),
            "fail_rate": float(1 - played.arrived.mean()),
            "half_trip_steps": float(half_trips.mean()) if len(half_trips) else None,
            "spl": float((played.arrived * played.distance / played.steps).mean()),
        }
        return measures, spread(rewards)


def mean_summary(several: Sequence[Summary]) -> Summary:
    """The mean over cities or sets of pictures. Each key counts only where it has a value."""
    merged: Summary = {}
    for key in dict.fromkeys(key for summary in several for key in summary):
        values = [summary[key] for summary in several if key in summary]
        known = [value for value in values if value is not None]
        if len(values) == 1 or not known:
            merged[key] = values[0]
        elif key == "by_episode":  # two cities' episodes have nothing in common
            continue
        elif key == "oracle_ratio_stderr":
            merged[key] = math.hypot(*known) / len(known)
        elif isinstance(values[0], dict):
            merged[key] = mean_summary(values)
        elif key in ("unseen", "unseen_sets"):
            merged[key] = all(values) if key == "unseen" else sum(values)
        else:
            merged[key] = fmean(known)
    return merged


class ScoringOptions(Settings):
    """The options of `citynav eval`."""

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
    summary: Summary
    animate: Callable[[], bytes]  # makes a GIF


def score_run(run: Run, options: ScoringOptions) -> Scores:
    device, episodes, seed = pick_device(options.device), options.episodes, options.seed
    if board := run.config.gridworld:
        on_board = BoardScorer(board, run.config.world.episode_steps, episodes, seed)
        policy = policies.trained(run.weights, device)
        return _on_board(f"{run.folder} learned", on_board, policy, options)

    agents, by_city = trained_agents(run, device, options.cities), {}
    if options.probes and agents[0].is_mapped:
        raise CitynavError(f"{run.folder} is a mapped agent: it has no goal LSTM for --probes")
    visits = visits_by_city([agent.city for agent in agents], options.visits)
    for agent, own in zip(agents, visits, strict=True):
        if options.visits and not own:
            print(f"{agent.city.path} is left out: no visit covers it", file=sys.stderr)
            continue
        tested = agent.with_goals(options.goals.replace("-", "_"))
        sets = picture_sets(own, options.changes, tested.seen)
        scorer = CityScorer(tested.city, tested.task, episodes, seed, own)
        scorecard = scorer.scorecard(tested.policy(), sets)
        summary = by_city[str(tested.city.path)] = scorecard.summary()
        if options.probes:
            summary.get("training_pictures", summary).update(probe(tested, seed).errors)
    summary = mean_summary(list(by_city.values()))
    if len(by_city) > 1:
        summary |= {"cities": by_city}
    return Scores(summary | {"episodes": episodes}, scorecard.animate)


def score_policy(
    policy: Policy | str,
    options: ScoringOptions,
    config: str | None = None,
    asked: Layer | None = None,
    batched: bool = False,
) -> Scores:
    """Score one of the `BASELINES` or a user's policy, under a `config` changed by `asked`."""
    name = f"the {policy}" if isinstance(policy, str) else "a policy"
    rules, episodes, seed = _rules(config, asked or {}), options.episodes, options.seed
    if options.probes or (options.goals != "all" and rules.task.held_out == "none"):
        raise CitynavError(f"--goals and --probes are for a trained run, not {name}")
    make: PolicyFactory = UserPolicy(policy, batched)
    if board := rules.gridworld:
        on_board = BoardScorer(board, steps := rules.world.episode_steps, episodes, seed)
        if policy == "oracle" and not on_board.oracle:
            raise CitynavError("this board has no oracle: it is too large, or has random obstacles")
        if isinstance(policy, str):
            make = policies.grid_oracle(steps) if policy == "oracle" else policies.at_random
        return _on_board("this is", on_board, make, options)

    if len(options.cities) != 1:
        raise CitynavError(f"{name} needs a --city, and takes only one")
    city = open_city(options.cities[0], rules.view)
    task = rules.task.model_copy(update={"goals": options.goals.replace("-", "_")})
    [visits] = visits_by_city([city], options.visits)
    sets = picture_sets(visits, options.changes, {city.fingerprint})
    scorer = CityScorer(city, task, episodes, seed, visits)
    if isinstance(policy, str):
        make = policies.oracle(city, task) if policy == "oracle" else policies.heuristic(city)
        scorecard = scorer.blind_scorecard(make, sets)
    else:
        scorecard = scorer.scorecard(make, sets)
    return Scores(scorecard.summary() | {"episodes": episodes}, scorecard.animate)


def _rules(config: str | None, asked: Layer) -> RunConfig:
    """The settings for scoring a policy that has no run of its own."""
    if idle := asked.keys() - set(_RULES):
        raise CitynavError(
            f"{min(idle)} does not bear on a score: those that do are {', '.join(_RULES)}"
        )
    preset = config or ("gridworld" if "gridworld" in asked else "unguided")
    layer = merge(config_layer(preset), asked)
    if "world" in asked and not layer.get("gridworld"):
        raise CitynavError(
            "in a city every episode that is scored has 1,000 steps: leave world out"
        )
    cities = [] if layer.get("gridworld") else ["any"]
    return validate(RunConfig, merge(layer, {"cities": cities, "steps": 1}))


def _on_board(
    subject: str, scorer: BoardScorer, policy: PolicyFactory, options: ScoringOptions
) -> Scores:
    if options.cities or options.goals != "all" or options.probes:
        raise CitynavError(f"{subject} GridWorld: it takes no --city, --goals or --probes")
    refuse_pictures_on_board(subject, [*options.visits, *options.changes])
    measures, by_episode = scorer.score(policy)
    summary = by_episode | {"episodes": options.episodes}
    film = partial(animate_grid, scorer.board, scorer.episode_steps, policy, options.seed)
    return Scores(measures | summary, film)


def refuse_pictures_on_board(subject: str, visits_and_changes: Sequence[object]) -> None:
    if visits_and_changes:
        raise CitynavError(
            f"{subject} GridWorld, which has no camera: it takes no --visit or --change"
        )
