"""The nodes' parameters. Free of rclpy, so that a launcher can use them too."""

from pydantic import Field

from citynav.envs.courier import TaskSettings
from citynav.envs.curriculum import Curriculum
from citynav.envs.world import WorldSettings
from citynav.settings import Settings


class NodeParameters(Settings):
    queue_depth: int = Field(default=128, ge=1)
    """Steps that a topic keeps for a subscriber that is busy or starts late."""


class _Seeded(NodeParameters):
    seed: int = Field(default=0, ge=0)
    """The run's seed."""
    start_step: int = Field(default=0, ge=0)
    """Agent steps that a resumed run has already trained on."""


class _InCity(_Seeded):
    city: str = Field(min_length=1)
    """The city's folder."""


class _Computing(NodeParameters):
    device: str = "auto"
    """auto, cpu or cuda; auto means CUDA when there is a card."""
    threads: int = Field(default=1, ge=1)
    """CPU threads for the network while agents move."""


class StreetLearnParameters(_InCity, WorldSettings):
    goal_radius_m: float = Field(default=TaskSettings().goal_radius_m, ge=1)
    """The courier's goal radius: nobody starts in a piece of the city too small for it."""


class CourierParameters(_InCity, TaskSettings, Curriculum):
    pass


class PolicyParameters(_Seeded, _Computing):
    pass


class TrainerParameters(_Computing):
    run: str = Field(min_length=1)
    """The run's folder, which holds its config.yaml."""
    patience_s: float = Field(default=120.0, gt=0)
    """How long to wait for a step before giving up and naming the silent topics."""
