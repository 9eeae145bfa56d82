"""A run's settings, and how presets, files and options combine into them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from citynav.agents.devices import DeviceName
from citynav.agents.network import NetworkSettings
from citynav.bounded_yaml import MAX_DEPTH, load_yaml, parse_yaml
from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.envs.goals import Curriculum
from citynav.envs.grid import Board
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError, parsing, shortened
from citynav.files import reading
from citynav.learning.auxiliary import AuxiliarySettings, ShapingSettings
from citynav.learning.imitation import TeacherSettings
from citynav.learning.impala import LearnerSettings
from citynav.learning.pretraining import SurveySettings
from citynav.migrations import migrated_config
from citynav.perception.encoders import PRETRAINED
from citynav.settings import CONFIG_FOLDER, Settings
from citynav.user_classes import is_class_name, name_of

MAX_BATCH_STEPS = 65_536
_MAX_CITIES = 16
_MAX_VISITS = 16
MAX_ACTOR_GROUPS = 8
_MAX_GRID_INPUTS = 16_384

Layer = dict[str, Any]
"""Nested settings from one source: a preset, a file or the command line."""


class RunConfig(Settings):
    format_version: Literal[2] = 2
    """The version of the run's format."""
    method: Literal["impala", "guided", "mapped"] = "impala"
    """`impala` learns from experience, `guided` imitates the oracle, and `mapped` builds a map."""
    cities: tuple[str, ...] = ()
    """Folders of the cities to train in."""
    visits: tuple[str, ...] = Field(default=(), max_length=_MAX_VISITS)
    """Folders of other imports of the same streets, which are trained on too."""
    hold_out: tuple[int, ...] = ()
    """Numbers of the cities' own visits to leave out of training."""
    transfer_from: str | None = Field(default=None, min_length=1)
    """A run whose network is frozen and given pathways for the new cities."""
    gridworld: Board | None = None
    """A board to train on, in place of cities."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the first weights, the starts, the goals and the sampled actions."""
    minutes: float | None = Field(default=None, gt=0)
    """Minutes to train for, not counting the time to compute features."""
    steps: int | None = Field(default=None, ge=1)
    """Agent steps to train on, in whole batches, in place of `minutes`."""
    device: DeviceName = "auto"
    """`cpu`, `cuda`, or `auto`, which means CUDA when there is a GPU."""
    actor_groups: int | None = Field(default=None, ge=1, le=MAX_ACTOR_GROUPS)
    """Groups of actors on this host; null chooses by its cores."""
    encoder_weights: str | None = Field(default=None, min_length=1)
    """A folder with the pretrained encoder's model.safetensors; null means Hugging Face."""
    place_model: str = Field(default="dinov2", min_length=1)
    """The model for a robot's keyframes: `dinov2`, `none`, an ONNX file or folder, or hf://ID."""
    place_weights: str | None = Field(default=None, min_length=1)
    """A folder with DINOv2-small's model.safetensors, for keyframes; null means Hugging Face."""
    view: ViewSettings = PAPER_VIEW
    world: WorldSettings = WorldSettings()
    task: TaskSettings = TaskSettings()
    curriculum: Curriculum | None = None
    """The curriculum, which starts with nearby goals; null turns it off."""
    network: NetworkSettings = NetworkSettings()
    learner: LearnerSettings = LearnerSettings()
    shaping: ShapingSettings | None = None
    """Shaped rewards; null turns them off."""
    auxiliary: AuxiliarySettings | None = None
    """Auxiliary losses; null turns them off."""
    survey: SurveySettings | None = None
    """The pretraining of the method `guided`; null turns it off."""
    teacher: TeacherSettings | None = None
    """The imitation losses of the method `guided`."""

    @property
    def worlds(self) -> int:
        return len(self.cities) or 1

    @property
    def is_pretrained(self) -> bool:
        """Whether the agent sees through a frozen descriptor, whose features are cached."""
        return self.network.encoder in PRETRAINED and self.network.vision and not self.gridworld

    @property
    def user_classes(self) -> tuple[str, ...]:
        """The MODULE:CLASS names that the run would import."""
        names = self.network.encoder, self.learner.extra_loss, self.task.kind
        return tuple(str(name) for name in names if is_class_name(name))

    @property
    def batch_steps(self) -> int:
        return self.worlds * self.world.agents * self.learner.unroll_steps

    def world_seed(self, world: int) -> int:
        """The seed of one world's nodes."""
        return stream_seed(self.seed, Stream.WORLD, world) if world else self.seed

    @field_validator("hold_out")
    @classmethod
    def _further_visits(cls, numbers: tuple[int, ...]) -> tuple[int, ...]:
        if min(numbers, default=2) < 2:
            raise ValueError("give a visit from 2 up: 1 is the city's own, which is always learned")
        return tuple(sorted(set(numbers)))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.minutes is None) == (self.steps is None):
            raise ValueError("give either --minutes or --steps")
        if self.method == "mapped":
            self._check_mapped()
        if self.method == "guided":
            self._check_guided()
        elif self.survey or self.teacher:
            raise ValueError("survey and teacher belong to the method guided: see its preset")
        if self.gridworld:
            self._check_grid(self.gridworld)
        elif not 1 <= len(self.cities) <= _MAX_CITIES:
            raise ValueError(f"give a --city to train in, or up to {_MAX_CITIES} of them")
        if self.network.architecture == "goalnav" and len(self.cities) > 1:
            raise ValueError("goalnav has no pathway for each city: give it one --city")
        if self.network.architecture == "goalnav" and not self.network.skip:
            raise ValueError("goalnav has no skip connection to remove: leave network.skip true")
        if self.network.encoder_arguments and not is_class_name(self.network.encoder):
            raise ValueError("network.encoder_arguments needs a network.encoder of your own")
        if self.learner.extra_loss_arguments and not self.learner.extra_loss:
            raise ValueError("learner.extra_loss_arguments needs a learner.extra_loss")
        if self.task.goals != "training":
            raise ValueError("a run trains on task.goals=training; `eval --goals` chooses others")
        if (self.steps or 0) > (self.learner.anneal_steps or math.inf):
            raise ValueError("steps is past learner.anneal_steps, after which nothing is learned")
        groups = self.actor_groups or 1
        if groups * self.batch_steps > MAX_BATCH_STEPS:
            raise ValueError(
                "world.agents times learner.unroll_steps, over all cities and groups, is"
                f" {groups * self.batch_steps:,}, more than the {MAX_BATCH_STEPS:,} allowed"
            )
        if groups > 1 and groups * self.worlds > MAX_ACTOR_GROUPS:
            raise ValueError(f"actor_groups times the cities may be at most {MAX_ACTOR_GROUPS}")
        return self

    def _check_guided(self) -> None:
        if not self.is_pretrained or self.network.encoder == "auto":
            raise ValueError(
                "the method guided needs network.encoder=resnet18 or dinov2, and vision:"
                " other encoders learn with the preset default"
            )
        if not self.teacher:
            raise ValueError("the method guided needs its teacher: the preset default has none")
        if self.auxiliary:
            raise ValueError("the method guided takes no auxiliary: its teacher has such losses")

    def _check_mapped(self) -> None:
        for name in ("gridworld", "transfer_from", "shaping", "auxiliary"):
            if getattr(self, name):
                raise ValueError(f"the mapped agent takes no {name}: see the preset mapped")
        if self.task.kind != "courier" or self.learner.extra_loss:
            raise ValueError("the mapped agent takes no task.kind and no learner.extra_loss")
        if not self.is_pretrained:
            raise ValueError(
                "the mapped agent needs network.encoder=resnet18 or dinov2, and vision"
            )
        if self.task.goal_code in ("binned", "none"):
            raise ValueError(
                "the mapped agent needs its goal's node: use task.goal_code=landmarks or scalars"
            )

    def _check_grid(self, board: Board) -> None:
        if self.network.encoder not in ("paper", "auto") or self.view != PAPER_VIEW:
            raise ValueError(
                "gridworld has no pictures: leave network.encoder and view as they are"
            )
        of_cities = "cities", "visits", "hold_out", "transfer_from"
        for name in (*of_cities, "shaping", "auxiliary", "curriculum"):
            if getattr(self, name):
                raise ValueError(f"gridworld takes no {name}: start from the preset gridworld")
        if self.task != TaskSettings():
            raise ValueError("task is the courier's: GridWorld's rules are under gridworld")
        if board.goal and board.goal_method == "random":
            raise ValueError("gridworld.goal needs gridworld.goal_method=right_bottom, not random")
        if any(board.start) and board.start_method == "random":
            raise ValueError("gridworld.start needs gridworld.start_method=left_top, not random")
        if board.surroundings_size * len(board.surroundings_values) > _MAX_GRID_INPUTS:
            raise ValueError(
                f"gridworld's state is too large to learn: {board.surroundings_size:,} numbers of"
                f" {len(board.surroundings_values)} values, where the product may be"
                f" {_MAX_GRID_INPUTS:,}"
            )


def _preset_names() -> list[str]:
    return sorted(path.stem for path in CONFIG_FOLDER.glob("*.yaml"))


def config_layer(preset_or_file: str) -> Layer:
    """A preset, a run's stored settings, or a YAML file on top of its preset (or `default`)."""
    if preset_or_file in _preset_names():
        layer = read_yaml(CONFIG_FOLDER / f"{preset_or_file}.yaml")
        base = layer.pop("preset", None)
        return merge(config_layer(base), layer) if base else layer
    known = f"the presets are {', '.join(_preset_names())}"
    if not Path(preset_or_file).exists():
        raise CitynavError(f"--config {preset_or_file}: no such file or preset; {known}")
    layer = read_yaml(Path(preset_or_file))
    is_whole = "format_version" in layer and "preset" not in layer
    preset = layer.pop("preset", "default")
    if preset not in _preset_names():
        raise CitynavError(f"{preset_or_file}: preset {shortened(preset)} is unknown; {known}")
    if "format_version" in layer:
        with parsing(preset_or_file):
            layer = migrated_config(layer, config_layer("default"))
    return layer if is_whole else merge(config_layer(preset), layer)


def named_classes(config: str | None, asked: Layer) -> list[str]:
    """The classes that the user has named directly, and so trusts.

    Those in a stored run's config.yaml do not count, even when it is given as the `config`.
    """
    layer = config_layer(config) if config else {}
    names = []
    for each in (asked, {} if "format_version" in layer else layer):
        for group, key in (("network", "encoder"), ("learner", "extra_loss"), ("task", "kind")):
            value = each[group].get(key) if isinstance(each.get(group), dict) else None
            names.append(name_of(value))
    return [name for name in names if is_class_name(name)]


def asked_layer(assignments: Sequence[str] | Mapping[str, Any]) -> Layer:
    if isinstance(assignments, Mapping):
        return settings_layer(assignments)
    return assignments_layer(assignments)


def settings_layer(settings: Mapping[str, Any]) -> Layer:
    """A layer from keys such as `learner.discount`, nested mappings, or both."""
    if not isinstance(settings, Mapping):
        raise CitynavError(f"settings is {settings!r}: give a dict, such as {{'world.agents': 64}}")
    layer: Layer = {}
    for key, value in settings.items():
        value = settings_layer(value) if isinstance(value, Mapping) else value
        layer = merge(layer, _nested(str(key), value))
    return layer


def assignments_layer(assignments: Iterable[str]) -> Layer:
    """A layer from texts such as `learner.discount=0.9`, whose values are YAML."""
    layer: Layer = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        option = f"--set {shortened(assignment)}"
        value = parse_yaml(text, f"{option}: the value")
        if not equals or not key or not text or key.count(".") >= MAX_DEPTH:
            raise CitynavError(f"{option}: expected KEY=VALUE")
        layer = merge(layer, _nested(key, value))
    return layer


def _nested(dotted_key: str, value: Any) -> Layer:
    for part in reversed(dotted_key.strip().split(".")):
        value = {part: value}
    return value


def merge(under: Layer, over: Layer) -> Layer:
    """Merge two layers; `over` wins key by key. Its minutes or steps replace both of `under`'s."""
    merged = dict(under)
    if over.get("minutes") is not None or over.get("steps") is not None:
        merged = {key: value for key, value in under.items() if key not in ("minutes", "steps")}
    for key, value in over.items():
        nested = isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = merge(under[key], value) if nested else value
    return merged


def read_yaml(path: Path) -> Layer:
    with reading(path):
        layer = load_yaml(path) or {}
    if not isinstance(layer, dict):
        raise CitynavError(f"{path} holds no settings: expected lines of `key: value`")
    return layer
