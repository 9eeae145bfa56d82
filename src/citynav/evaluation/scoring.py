"""Scoring a run, a baseline or a user's policy, as `citynav eval` and `citynav.evaluate` do."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, model_validator
from typing_extensions import Self

from citynav.agents.baselines import solvable
from citynav.agents.devices import DeviceName, pick_device
from citynav.city.store import open_city
from citynav.envs.grid import Board
from citynav.envs.world import EVERYONE
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.drawing.animation import animate_grid
from citynav.evaluation.episodes import AGENTS_AT_ONCE
from citynav.evaluation.grid import score_grid
from citynav.evaluation.metrics import spread
from citynav.evaluation.pictures import picture_sets, visits_by_city
from citynav.evaluation.probes import probe
from citynav.evaluation.scorecard import Summary, mean_summary, score_pictures
from citynav.evaluation.subjects import trained_agents
from citynav.evaluation.user_policies import Policy, UserPolicy
from citynav.learning.config import Layer, RunConfig, config_layer, merge
from citynav.learning.run import Run
from citynav.settings import Settings, validate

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
