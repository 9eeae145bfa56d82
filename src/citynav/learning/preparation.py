"""Turning a user's request into a run's folder: a new run, a resumed one, or a transfer."""

import logging
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from citynav.agents.checkpoint import CHECKPOINT_FOLDER, save_checkpoint
from citynav.agents.devices import fast_dtype, pick_device
from citynav.city.store import RUNS_CITY, City, open_city
from citynav.city.view_sizes import Band
from citynav.city.visits import Visit
from citynav.envs.goals import goal_code, landmarks_xy_m, piece_spans_m, start_nodes
from citynav.envs.simulation import Simulation
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.files import (
    draft_of,
    make_subfolder,
    replace_file,
    require_no_link,
    require_unused,
    writing,
)
from citynav.learning.config import Layer, RunConfig, asked_layer, config_layer, merge
from citynav.learning.feature_store import features_file
from citynav.learning.initialisation import first_checkpoint
from citynav.learning.losses import ExtraLoss
from citynav.learning.run import (
    CONFIG_FILE,
    LOCK_FILES,
    LOG_FOLDER,
    PLACES_FOLDER,
    RECORDING,
    Run,
    claimed,
    locked,
    open_run,
    write_config,
)
from citynav.migrations import NO_MESSAGE_LOSSES
from citynav.perception.backbones import VLAD, onnx_file, published_weights
from citynav.perception.encoders import UserEncoder
from citynav.settings import validate
from citynav.user_classes import is_class_name, require_trusted

_MAY_CHANGE_ON_RESUME = {
    "cities",
    "visits",
    "encoder_weights",
    "place_model",
    "place_weights",
    "transfer_from",
    "minutes",
    "steps",
    "device",
    "actor_groups",
}
_NEAR_LANDMARK_M = 500.0
_BLURRED = 1.25  # times the size at which a city is sharp

_log = logging.getLogger(__name__)


def prepare_run(
    out: Path,
    config: str | None = None,
    assignments: Sequence[str] | Layer = (),
    resume: bool = False,
    **options: object,
) -> Run:
    """Check everything that can be checked, and only then write the resolved config into `out`.

    `assignments` are texts of KEY=VALUE, or settings by key. `options` are top-level settings;
    those that are None or empty were not given.
    """
    chosen = {key: value for key, value in options.items() if not _is_left_out(value)}
    asked = merge(asked_layer(assignments), chosen)
    if resume:
        for name in (CHECKPOINT_FOLDER, LOG_FOLDER):
            require_no_link(out / name)
        run = _resumed(open_run(out), config, asked)
    else:
        _require_new(out, asked.get("cities", ()))
        run = Run(out, new_config(config, asked), None)
    require_trusted(run.config.user_classes, config or "the run")
    cities = run.open_cities()
    run = replace(run, config=_fitted_task(run.config, cities))
    check_cities(run, cities)
    _check_user_classes(run.config)
    fast_dtype(pick_device(run.config.device))
    resolved = _with_absolute_paths(run, cities)
    first, keyframe_maps = None, dict[Path, bytes]()
    if resolved.is_pretrained and run.checkpoint is None:
        first, keyframe_maps = first_checkpoint(Run(out, resolved, None), cities)
    elif resolved.is_pretrained:
        for city in cities:  # the cache may have been cleared
            features_file(run, city)
    out.mkdir(parents=True, exist_ok=True)
    with claimed(out), locked(out):
        # Again, since another command may have written meanwhile.
        if not resume:
            _require_new(out, resolved.cities)
            if len(cities) == 1 and cities[0].has_paths:
                resolved = resolved.model_copy(update={"cities": (_own_copy(cities[0], out),)})
        write_config(out, resolved)
        for path, contents in keyframe_maps.items():
            make_subfolder(out / PLACES_FOLDER)
            replace_file(path, contents)
        if first:
            save_checkpoint(out, first)
        return open_run(out)


def _is_left_out(option: object) -> bool:
    return option is None or (isinstance(option, tuple) and not option)


def new_config(config: str | None, asked: Layer) -> RunConfig:
    """A new run's settings.

    A transfer takes its source's network and view. Without a `config` it also takes the source's
    other settings, except those that belong to its cities or its machine.
    """
    layer = config_layer(config or "default")
    source_folder = merge(layer, asked).get("transfer_from")
    if not isinstance(source_folder, str):
        new = _validated(merge(layer, asked))
        if new.network.route_table:
            raise CitynavError(
                "network.route_table: stored runs keep theirs, but none is trained any more;"
                " the preset guided is the nearest"
            )
        network = new.network.model_copy(update={"encoder": _settled_encoder(new)})
        return new.model_copy(update={"network": network})
    source = (stored := open_run(source_folder)).config
    if source.gridworld or source.method == "mapped" or source.network.architecture == "goalnav":
        raise CitynavError(f"{source_folder} has no city's pathway to transfer beside")
    if source.network.route_table:
        raise CitynavError(f"{source_folder} has a route table, which a new city cannot be given")
    own: Layer = dict.fromkeys(["cities", "visits", "hold_out", "device", "actor_groups"], True)
    inherited = source.model_dump(mode="json", exclude=own | {"task": {"landmarks"}})
    layer = layer | {key: inherited[key] for key in ("network", "view")} if config else inherited
    new = _validated(merge(layer, asked))
    for key in ("network", "view"):
        if getattr(new, key) != getattr(source, key):
            raise CitynavError(f"a transfer cannot change {key}: it is that of {source_folder}")
    if new.teacher and not source.teacher:
        raise CitynavError(f"a transfer cannot add a teacher: {source_folder} learned without one")
    if new.auxiliary and not stored.weights.under("heads.direction."):
        return new.model_copy(
            update={"auxiliary": new.auxiliary.model_copy(update=NO_MESSAGE_LOSSES)}
        )
    return new


def _validated(layer: Layer) -> RunConfig:
    """Validate, after dropping the settings of `guided` from a run of `impala` with a warning."""
    idle = [key for key in ("survey", "teacher") if layer.get(key) is not None]
    if idle and layer.get("method", "impala") == "impala":
        _log.warning(
            f"the settings under {' and '.join(idle)} are not used: they are for --config guided"
        )
        layer = layer | dict.fromkeys(idle)
    return validate(RunConfig, layer)


def _settled_encoder(config: RunConfig) -> str:
    """The encoder, with `auto` resolved so that the stored run says which it has."""
    if config.network.encoder != "auto":
        return config.network.encoder
    if config.is_pretrained and not config.encoder_weights and config.method == "impala":
        try:
            published_weights("resnet18")
        except CitynavError as error:
            _log.warning(f"{error}: training the paper's encoder instead")
            return "paper"
    return "resnet18" if config.is_pretrained else "paper"


def _resumed(run: Run, config: str | None, asked: Layer) -> Run:
    """The run with its new settings. Minutes are added to those spent; steps are the new total."""
    saved, progress = run.config.model_dump(mode="json"), run.progress
    if run.config.method == "mapped" and run.checkpoint:
        raise CitynavError(f"{run.folder} holds a finished map, which --resume cannot add to")
    if run.config.network.route_table and not progress.steps:
        raise CitynavError(
            f"{run.folder} stopped before its route table was fitted: start a new run"
        )
    repeated = config_layer(config) if config else {}
    ignored = _MAY_CHANGE_ON_RESUME | ({"network", "view"} if run.config.transfer_from else set())
    repeated = {key: value for key, value in repeated.items() if key not in ignored}
    new = _validated(merge(merge(saved, repeated), asked))
    if new.network.encoder == "auto":
        settled = new.network.model_copy(update={"encoder": run.config.network.encoder})
        new = new.model_copy(update={"network": settled})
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


def _fitted_task(config: RunConfig, cities: Sequence[City]) -> RunConfig:
    """Adjust a mapped run's default goal radius and goal code, if a city is too small for them."""
    if config.method != "mapped":
        return config
    task, fitted = config.task, dict[str, object]()
    span_m = min(piece_spans_m(city.graph, np.ones(len(city.graph), bool)).max() for city in cities)
    if span_m <= 2 * task.goal_radius_m:
        fitted["goal_radius_m"] = max(round(float(span_m) / 4, 1), 1.0)
    if not task.landmarks and min(len(city.landmarks) for city in cities) < 2:
        fitted["goal_code"] = "scalars"
    unset = {key: value for key, value in fitted.items() if key not in task.model_fields_set}
    return config.model_copy(update={"task": task.model_copy(update=unset)})


def _with_absolute_paths(run: Run, cities: Sequence[City]) -> RunConfig:
    config, is_new = run.config, run.checkpoint is None
    paths: Layer = {
        "cities": tuple(str(city.path.resolve()) for city in cities),
        "visits": tuple(str(Path(folder).resolve()) for folder in config.visits),
    }
    if config.transfer_from:
        paths["transfer_from"] = str(Path(config.transfer_from).resolve())
    if is_new and (model := config.place_model) not in ("dinov2", "none"):
        file = onnx_file(model)
        paths["place_model"] = model if model.startswith("hf://") else str(file.resolve())
    if is_new and config.place_weights:
        file = published_weights(VLAD, config.place_weights, "place_weights")
        paths["place_weights"] = str(file.parent.resolve() / file.name)
    return config.model_copy(update=paths)


def check_cities(run: Run, cities: list[City]) -> None:
    """Raise unless the run can train in these cities, and warn of what will train badly."""
    config, taken = run.config, {}
    _check_own_visits(config, cities)
    _check_visits(run, cities)
    if (source := config.transfer_from) and run.checkpoint is None:
        taken = {old.fingerprint: f"learned by {source}" for old in open_run(source).city_records}
    for city in cities:
        if same := city.fingerprints & taken.keys():
            raise CitynavError(f"{city.path} is already {taken[min(same)]}")
        taken |= dict.fromkeys(city.fingerprints, f"given as {city.path}")
        if config.method != "mapped":
            start_nodes(city, config.task)
        sharp_px = Band.of(city.panoramas).sharpest_view_px(config.view.field_of_view_deg)
        if config.view.size_px > _BLURRED * sharp_px:
            _log.warning(
                f"{city.path} is sharp up to {sharp_px} px, so views of {config.view.size_px}"
                " will be blurred: see --view-size of `city import` and `city generate`"
            )
        if config.task.held_out != "none":
            start_nodes(city, config.task.model_copy(update={"goals": "held_out"}))
        if config.task.kind == "courier":
            goal_code(city, config.task)
        else:
            trial = Simulation(city, WorldSettings(agents=2), config.task, seed=0)
            trial.step(np.zeros(2, np.int64))
        if config.task.landmarks and config.task.goal_code == "landmarks":
            gap_m = KDTree(city.graph.xy_m).query(landmarks_xy_m(city, config.task))[0].min()
            if gap_m > _NEAR_LANDMARK_M:
                _log.warning(
                    f"the nearest of task.landmarks is {gap_m:,.0f} m outside {city.path},"
                    " so its goals will be hard to tell apart"
                )


def _check_own_visits(config: RunConfig, cities: list[City]) -> None:
    """Check `hold_out`, and print which of the cities' own visits are learned."""
    most = max((city.visit_count for city in cities), default=1)
    if max(config.hold_out, default=0) > most:
        has = f"the last is {most}" if most > 1 else "there is only the city's own"
        raise CitynavError(f"--hold-out {max(config.hold_out)}: there is no such visit; {has}")
    named_visits = {open_city(folder).fingerprint: folder for folder in config.visits}
    for city in cities:
        learned = ["1"]
        for number, folder in enumerate(city.visit_folders, 2):
            is_held = number in config.hold_out
            if named_visits and (twice := named_visits.get(open_city(folder).fingerprint)):
                state = "held out" if is_held else "learned without being named"
                raise CitynavError(f"--visit {twice} is visit {number} of {city.path}, and {state}")
            learned += [] if is_held else [str(number)]
            if is_held:
                print(f"{folder} is held out: score it with eval --visit", file=sys.stderr)
        if city.visit_folders:
            which = f"visits {', '.join(learned)}" if learned[1:] else "visit 1"
            print(f"learning {which} of the {city.visit_count} in {city.path}", file=sys.stderr)


def _check_visits(run: Run, cities: list[City]) -> None:
    """Check the run's visits, and print how much of each city they cover."""
    unused = {open_city(folder).fingerprint: folder for folder in run.config.visits}
    if len(unused.keys() - {city.fingerprint for city in cities}) < len(run.config.visits):
        raise CitynavError("a --visit is given twice, or has the pictures of --city")
    for index, city in enumerate(cities, -len(cities)):
        visits = run.open_visits(city)
        if run.checkpoint and not _are_learned(visits, run.city_records[index].visits):
            raise CitynavError(f"--resume cannot change visits: see {run.folder / CONFIG_FILE}")
        for visit in visits:
            unused.pop(visit.source.fingerprint, None)
            print(
                f"{visit.source.path} covers {visit.coverage:.0%} of {city.path}", file=sys.stderr
            )
    if unused:
        raise CitynavError(f"{min(unused.values())} covers none of the run's cities")


def _are_learned(visits: Sequence[Visit], learned: Sequence[str]) -> bool:
    """Whether the visits are exactly those with the fingerprints `learned`."""
    matches = [visit.source.fingerprints.intersection(learned) for visit in visits]
    return all(matches) and set().union(*matches) == set(learned)


def _check_user_classes(config: RunConfig) -> None:
    """Build each of the user's classes once, so that a faulty one leaves no run behind."""
    with torch.random.fork_rng(devices=[]):
        if is_class_name(config.network.encoder):
            UserEncoder(config.view.shape, config.network.encoder, config.network.encoder_arguments)
        if config.learner.extra_loss:
            ExtraLoss(config.learner.extra_loss, config.learner.extra_loss_arguments)


def _require_new(out: Path, cities: Any) -> None:
    """Raise if `out` holds more than a killed start's leftovers and `citynav teach`'s files."""
    allowed = [*LOCK_FILES, draft_of(out / CONFIG_FILE).name]
    named = cities if isinstance(cities, list | tuple) else ()
    if any(Path(str(city)).resolve() == out.resolve() / RUNS_CITY for city in named):
        allowed += RUNS_CITY, RECORDING
    require_unused(out, "choose another --out, or add --resume", allowed)


def _own_copy(city: City, out: Path) -> str:
    """Copy the city into the run, so that a robot needs only the run's folder."""
    if city.path.resolve() != (own := out.resolve() / RUNS_CITY):
        runs = shutil.ignore_patterns(out.resolve().name)  # the run may lie in its city
        with writing(own):
            shutil.copytree(
                city.path, own, ignore=runs if own.is_relative_to(city.path.resolve()) else None
            )
    return str(own)
