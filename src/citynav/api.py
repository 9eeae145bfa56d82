"""The functions that `citynav` exports for training and scoring. Each mirrors a command."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from citynav.agents.agent import Agent
from citynav.agents.baselines import EnvOracle
from citynav.errors import CitynavError
from citynav.evaluation.policies import Policy
from citynav.evaluation.scoring import BASELINES, Scores, ScoringOptions, score_policy, score_run
from citynav.files import replace_file
from citynav.learning.config import named_classes, settings_layer
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.ros.bringup.training import run_training
from citynav.settings import validate
from citynav.user_classes import trusting

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder] | None
Trust = str | type | Iterable[str | type] | None


def train(
    out: Folder,
    city: Folders = None,
    *,
    config: Folder | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    visit: Folders = None,
    hold_out: int | Iterable[int] | None = None,
    transfer_from: Folder | None = None,
    seed: int | None = None,
    device: str | None = None,
    resume: bool = False,
    in_process: bool = True,
    namespace: str | None = None,
    accept_actors: bool = False,
    trust: Trust = (),
    callback: Callable[[dict[str, float]], object] | None = None,
) -> Path:
    """Train an agent into the new folder `out`, as `citynav train` does, and return that folder.

    `city` and `visit` are a folder or several. `config` is a preset or a YAML file, and `settings`
    changes it by key, as in `{"learner.discount": 0.9}`. With `in_process=False` the training runs
    through the ROS nodes. A city's own visits are learned too, but for the numbers in `hold_out`.

    `callback` is called after each update with a dict of `steps`, `updates`, `seconds`, the share
    that is `done`, and the measures that TensorBoard gets. If it returns False, the run is saved
    and stops. Ctrl-C also saves it, before `KeyboardInterrupt` is raised. `resume` goes on.

    A class that `settings` or `config` names is imported. One that only a stored run names, under
    `resume` or `transfer_from`, must be listed in `trust`.
    """
    folder, cities, asked = Path(_expanded(out)), _folders(city), settings_layer(settings or {})
    preset, stopped = _expanded(config) if config else None, False

    def on_update(measures: dict[str, float]) -> None:
        nonlocal stopped
        answer = callback(measures) if callback else None
        stopped |= answer is not None and not answer

    options: dict[str, Any] = {"steps": steps, "minutes": minutes, "seed": seed, "device": device}
    options |= {"cities": cities, "visits": _folders(visit)}
    if hold_out is not None:
        several = isinstance(hold_out, Iterable) and not isinstance(hold_out, str)
        options["hold_out"] = tuple(hold_out) if several else (hold_out,)  # type: ignore[arg-type]
    options |= {"transfer_from": transfer_from and _expanded(transfer_from)}
    prepare = partial(prepare_run, folder, preset, asked, resume, **options)
    how: dict[str, Any] = {"namespace": namespace, "accept_actors": accept_actors}
    how |= {"callback": on_update if callback else None, "stopped": lambda: stopped}
    # A run seeds PyTorch, whose generator is the caller's.
    with trusting(trust), trusting(named_classes(preset, asked)), torch.random.fork_rng(devices=[]):
        try:
            run = run_training(folder, prepare, cities, in_process, **how)
        except SystemExit as error:
            if in_process:
                raise
            raise CitynavError(f"{folder}: a node has failed, and has printed why") from error
    if run and not (stopped or run.progress.finished(run.config)):
        raise KeyboardInterrupt(f"{folder} is saved: go on with resume=True")
    return folder


def evaluate(
    policy: Folder | Agent | Policy,
    city: Folders = None,
    *,
    episodes: int = 64,
    seed: int = 0,
    visit: Folders = None,
    change: str | Iterable[str] | None = None,
    batched: bool | None = None,
    config: Folder | None = None,
    settings: Mapping[str, Any] | None = None,
    goals: str = "all",
    probes: bool = False,
    animation: Folder | None = None,
    device: str = "auto",
    trust: Trust = (),
) -> dict[str, Any]:
    """Score a policy against the oracle, and return what `citynav eval --json` prints.

    `policy` is a run's folder, a loaded agent, "oracle", "heuristic", or anything with `reset()`
    and `act(observation, reward)`. One `seed` gives all of them the same starts and goals.

    Your own policy plays one episode after another. With `batched=True`, or an attribute `batched`
    that is true, it gets up to 128 episodes at once, as from `gymnasium.make_vec`. It plays under
    the `task`, `view` or `gridworld` of `config` and `settings`, which are as for `train`.
    A run brings its own, and by default its own cities.

    `visit` is other pictures of the same streets, and `change` the name of a change to the views,
    such as "blur" or "all". Either may be several. The other options are the command's.
    """
    changes = (change,) if isinstance(change, str) else change or ()
    arguments: dict[str, Any] = {"cities": _folders(city), "visits": _folders(visit)}
    arguments |= {"changes": changes, "episodes": episodes, "seed": seed, "device": device}
    arguments |= {"goals": goals, "probes": probes, "animation": animation}
    options = validate(ScoringOptions, arguments)
    preset, asked = _expanded(config) if config else None, settings_layer(settings or {})
    if isinstance(policy, EnvOracle):  # which would go on looking at its own environment
        policy = "oracle"
    with trusting(trust), trusting(named_classes(preset, asked)):
        if isinstance(policy, Agent | os.PathLike | str) and policy not in BASELINES:
            if preset or asked:
                raise CitynavError(
                    "a run is scored under its own settings: give no config and no settings"
                )
            scores = _score_stored(policy, options)
        elif isinstance(policy, str | Policy) and not isinstance(policy, type):
            is_batched = getattr(policy, "batched", False) if batched is None else batched
            scores = score_policy(policy, options, preset, asked, is_batched)
        else:
            raise CitynavError(
                f"a policy is an object with reset() and act(observation, reward), not {policy!r}"
            )
        if options.animation:
            replace_file(options.animation, scores.animate())
    return scores.summary


def oracle(env: Any) -> EnvOracle:
    """The best policy for one of citynav's Gymnasium environments, single or vector.

    Its `act(observation, reward)` reads the environment's true state, and may be asked at any step.
    """
    return EnvOracle(env)


def load_agent(
    run: Folder,
    *,
    city: Folder | None = None,
    device: str = "cpu",
    seed: int = 0,
    trust: Trust = (),
) -> Agent:
    """The newest agent in a run's folder. `seed` decides how its actions are sampled.

    Of several cities that it knows, it drives in the folder `city`, or else in the last. A run that
    names classes of a user's own opens only if `trust` lists them, as in `["mine:Tiny"]`.
    """
    with trusting(trust):
        return Agent(_expanded(run), None if city is None else _expanded(city), device, seed)


def _score_stored(policy: Folder | Agent, options: ScoringOptions) -> Scores:
    """Score a run, or a loaded agent with its present weights and by default in its own city."""
    if not isinstance(policy, Agent):
        return score_run(open_run(_expanded(policy)), options)
    if policy._city and not options.cities:
        options = options.model_copy(update={"cities": (policy._city,)})
    folder = policy._run.parents[1] if policy._run.is_file() else policy._run
    with trusting(policy._trusted):
        return score_run(replace(open_run(folder), checkpoint=policy._present_weights()), options)


def _expanded(folder: Folder) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise CitynavError(f"{folder!r} is not the name of a folder")
    return str(Path(folder).expanduser())


def _folders(folders: Folders) -> tuple[str, ...]:
    several = (
        folders if isinstance(folders, Iterable) and not isinstance(folders, str) else [folders]
    )
    return () if folders is None else tuple(map(_expanded, several))  # type: ignore[arg-type]
