"""From what a user asks for to a run's folder: a new run, a resumed one, or a transfer."""

import logging
from collections.abc import Sequence
from pathlib import Path

from scipy.spatial import KDTree

from citynav.agents.devices import pick_device
from citynav.city.store import City
from citynav.envs.goal_codes import goal_code, landmarks_xy_m
from citynav.envs.goals import start_nodes
from citynav.errors import CitynavError
from citynav.files import draft_of, require_unused
from citynav.learning.config import Layer, RunConfig, assignments_layer, config_layer, merge
from citynav.learning.locks import LOCK_FILES, claimed, locked
from citynav.learning.run import CONFIG_FILE, Run, open_run, write_config
from citynav.settings import validate

_MAY_CHANGE_ON_RESUME = {"cities", "transfer_from", "minutes", "steps", "device"}
_NEAR_LANDMARK_M = 500.0


def prepare_run(
    out: Path,
    config: str | None = None,
    assignments: Sequence[str] = (),
    resume: bool = False,
    **options: object,
) -> Run:
    """Check everything that can be checked, and only then write the resolved config into `out`.

    `options` are top-level settings; those that are None or empty were not given.
    """
    given = {key: value for key, value in options.items() if value not in (None, ())}
    asked = merge(assignments_layer(assignments), given)
    if resume:
        run = _resumed(open_run(out), config, asked)
    else:
        _require_new(out)
        run = Run(out, new_config(config, asked), None)
    cities = run.open_cities()
    check_cities(run, cities)
    pick_device(run.config.device)
    places: Layer = {"cities": tuple(str(city.path.resolve()) for city in cities)}
    if run.config.transfer_from:
        places["transfer_from"] = str(Path(run.config.transfer_from).resolve())
    resolved = run.config.model_copy(update=places)
    out.mkdir(parents=True, exist_ok=True)
    with claimed(out), locked(out):
        # Again, since another command may have written meanwhile.
        if not resume:
            _require_new(out)
        write_config(out, resolved)
        return open_run(out)


def _require_new(out: Path) -> None:
    left_by_a_kill = (*LOCK_FILES, draft_of(out / CONFIG_FILE).name)
    require_unused(out, "choose another --out, or add --resume", left_by_a_kill)


def new_config(config: str | None, asked: Layer) -> RunConfig:
    """A transfer takes its source's network, and without a `config` all else but its landmarks."""
    layer = config_layer(config or "default")
    source_folder = merge(layer, asked).get("transfer_from")
    if not isinstance(source_folder, str):
        return validate(RunConfig, merge(layer, asked))
    source = open_run(source_folder).config
    if source.gridworld or source.network.architecture == "goalnav":
        raise CitynavError(f"{source_folder} has no city's pathway to transfer beside")
    inherited = source.model_dump(
        mode="json", exclude={"cities": True, "device": True, "task": {"landmarks"}}
    )
    layer = layer | {"network": inherited["network"]} if config else inherited
    new = validate(RunConfig, merge(layer, asked))
    if new.network != source.network:
        raise CitynavError(f"a transfer cannot change network: it is that of {source_folder}")
    if new.teacher and not source.teacher:
        raise CitynavError(f"a transfer cannot add a teacher: {source_folder} learned without one")
    return new


def check_cities(run: Run, cities: list[City]) -> None:
    config = run.config
    source = config.transfer_from if run.checkpoint is None else None
    taken = (
        {old.fingerprint: f"learned by {source}" for old in open_run(source).locales}
        if source
        else {}
    )
    for city in cities:
        if city.fingerprint in taken:
            raise CitynavError(f"{city.path} is already {taken[city.fingerprint]}")
        taken[city.fingerprint] = f"given as {city.path}"
        start_nodes(city, config.task)
        if config.task.held_out != "none":
            start_nodes(city, config.task.model_copy(update={"goals": "held_out"}))
        goal_code(city, config.task)
        if config.task.landmarks and config.task.goal_code == "landmarks":
            gap_m = KDTree(city.graph.xy_m).query(landmarks_xy_m(city, config.task))[0].min()
            if gap_m > _NEAR_LANDMARK_M:
                logging.getLogger(__name__).warning(
                    f"the nearest of task.landmarks is {gap_m:,.0f} m outside {city.path},"
                    " so its goals will be hard to tell apart"
                )


def _resumed(run: Run, config: str | None, asked: Layer) -> Run:
    """Minutes asked for come on top of those spent; steps are the new total."""
    saved, progress = run.config.model_dump(mode="json"), run.progress
    repeated = config_layer(config) if config else {}
    ignored = _MAY_CHANGE_ON_RESUME | ({"network"} if run.config.transfer_from else set())
    repeated = {key: value for key, value in repeated.items() if key not in ignored}
    new = validate(RunConfig, merge(merge(saved, repeated), asked))
    changed = [
        key
        for key, value in new.model_dump(mode="json", exclude=_MAY_CHANGE_ON_RESUME).items()
        if value != saved[key]
    ]
    if len(new.cities) != len(run.config.cities):
        changed.append("the number of cities")
    if bool(new.transfer_from) != bool(run.config.transfer_from):
        changed.append("transfer_from")
    if changed:
        raise CitynavError(f"--resume cannot change {changed[0]}: see {run.folder / CONFIG_FILE}")
    if new.minutes and asked.get("minutes"):
        new = new.model_copy(update={"minutes": new.minutes + progress.seconds / 60})
    if progress.finished(new):
        raise CitynavError(
            f"{run.folder} has finished its {progress.steps:,} steps:"
            " to go on, give --minutes or a larger --steps"
        )
    return Run(run.folder, new, run.checkpoint)
