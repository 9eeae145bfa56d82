"""The nodes' parameters. Free of rclpy, so that a launcher can use them too."""

from typing import Any, Literal

from pydantic import Field

from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.envs.goals import CodeSettings, Curriculum, Place, StartSettings
from citynav.envs.grid import Board
from citynav.envs.tasks import TaskSettings, task_class
from citynav.envs.waypoints import Stops
from citynav.envs.world import WorldSettings
from citynav.robot.navigator import DriveSettings, TripSettings
from citynav.robot.sensors import SensorSettings
from citynav.robot.simulator import SimulatorSettings
from citynav.ros.interfaces.base_parameters import CommandParameters, NodeParameters

REMOTE_PREFIX = "actors_"  # of the namespace, under a trainer's, of a group that joins it
ANNOUNCEMENT = "invitation"


def world_prefixes(worlds: int) -> list[str]:
    """What each world's topics start with, under the trainer's namespace."""
    return [f"city_{world}/" for world in range(worlds)] if worlds > 1 else [""]


def further_groups(groups: int) -> list[str]:
    """The namespaces, under the trainer's, of its own groups of actors but the first."""
    return [f"group_{number}" for number in range(2, groups + 1)]


def world_rules(task: TaskSettings) -> dict[str, Any]:
    """The parameters of the `streetlearn` node that follow from the task."""
    rules = task.model_dump(include={*StartSettings.model_fields})
    return rules | {"task_ends_episodes": task_class(task).ends_episodes}


class _Seeded(NodeParameters):
    seed: int = Field(default=0, ge=0)
    """The run's seed."""
    start_step: int = Field(default=0, ge=0)
    """Agent steps that a resumed run has already trained on."""


class _InCity(NodeParameters):
    city: str = Field(min_length=1)
    """The city's folder."""


class _Trusting(NodeParameters):
    trust: tuple[str, ...] = ()
    """A YAML list of your classes, as MODULE:CLASS, that the node may import."""


class _Computing(NodeParameters):
    device: str = "auto"
    """auto, cpu or cuda; auto means CUDA when there is a GPU."""
    threads: int = Field(default=1, ge=1)
    """CPU threads for the node's network."""


class WorldParameters(_Seeded, WorldSettings):
    step_s: float = Field(default=0.0, ge=0, le=3600)
    """The least time between steps, so that a person can follow them."""


class _OnMap(NodeParameters):
    frame: str = Field(default="map", min_length=1)
    """The name of the city's frame: metres east and north of its middle."""


class _Managed(NodeParameters):
    autostart: bool = True
    """Whether the node configures and activates itself, or waits for a lifecycle manager."""
    resync: bool = True
    """Whether the node accepts any next step, so that others can be restarted."""


class _Resyncing(NodeParameters):
    resync: bool = False
    """Whether the node accepts any next step, so that others can be restarted."""


class StreetLearnParameters(_InCity, WorldParameters, StartSettings):
    """The world's parameters. Those about goals keep agents from starting in too small a piece."""

    view: ViewSettings = PAPER_VIEW
    """The camera, as YAML with the keys of the setting `view`."""
    visits: tuple[str, ...] = ()
    """A YAML list of other visits' folders, for episodes to choose from."""
    features: str = ""
    """A file of cached features, to publish in place of the views."""
    task_ends_episodes: bool = False
    """Whether a terminal `reward` starts a new episode."""


class _Ordered(_InCity, _Seeded, _Trusting, _OnMap):
    stops: Stops = ()
    """The first goals: a CSV file, or a YAML list of positions or names."""


class CourierParameters(_Ordered, _Resyncing, TaskSettings, Curriculum):
    errands: Literal["off", "wander"] = "off"
    """With `wander`, one agent takes your goals, and random ones between them."""


class RobotCourierParameters(_Ordered, CodeSettings, TripSettings):
    kind: str = "courier"
    """The run's task, which gives the goal codes."""
    visits: tuple[str, ...] = ()
    """A YAML list of other visits' folders; routes prefer what they saw."""
    dry_run: bool = False
    """Whether the driver is left out, so that nothing moves."""


class GridWorldParameters(WorldParameters):
    board: Board = Board()
    """The board, as YAML with the keys of the setting `gridworld`."""


class PolicyParameters(_Seeded, _Trusting, _Computing, _Resyncing):
    pathway: int = -1
    """Which city's goal pathway acts, counted from 0, or back from the last."""
    run: str = ""
    """A trained run's folder, whose agent acts in place of the one on `weights`."""
    features: bool = False
    """Whether the policy reads descriptors on `features`, in place of views on `observation`."""
    guest: bool = False
    """Whether the policy is a remote actor, which ends when its trainer does."""
    wait_s: float = Field(default=60.0, gt=0)
    """How long a remote actor waits for its trainer, at first and once that has gone."""


class TrainerParameters(_Trusting, _Computing):
    run: str = Field(min_length=1)
    """The run's folder, which holds its config.yaml."""
    patience_s: float = Field(default=120.0, gt=0)
    """How long to wait for a step before giving up and naming the silent topics."""
    accept_actors: bool = False
    """Whether to learn from groups of actors that join during the training."""
    actor_groups: int = Field(default=1, ge=1, le=64)
    """How many groups of actors start with the trainer."""


class SensorsParameters(_InCity, _OnMap, _Managed, SensorSettings):
    pace: Literal["camera", "policy", "driver", "steady"] = "driver"
    """What starts a step: each frame, the policy's action, the driver, or a steady timer."""
    obstacles: bool | Literal["auto"] = "auto"
    """Whether the robot needs `scan` or `points`; auto, once either has a publisher."""


class LocaliserParameters(_InCity, _OnMap, _Trusting, _Computing):
    run: str = Field(min_length=1)
    """A trained run's folder."""
    gps: bool = True
    """Whether the localiser uses GPS fixes."""
    timeout_s: float = Field(default=1.6, gt=0)
    """The position is lost after this long without a view or a fix."""
    base_frame: str = "base_link"
    """The frame in the header of `localiser/fix`."""
    taught_paths: bool = True
    """Whether views are registered with the city's taught paths."""
    publish_tf: bool | Literal["auto"] = "auto"
    """Whether to publish the map-to-odometry transform; auto does so if no other node does."""


class DriverParameters(_Managed, CommandParameters, DriveSettings):
    silent_when_idle: bool = False
    """Whether the driver publishes no zeros without a goal, so others can steer."""
    max_age_s: float = Field(default=1.0, ge=0)
    """Odometry stamped further from the clock is refused; 0 takes any."""
    needs_collision_monitor: bool = False
    """Whether the robot stands still unless its commands reach a node named `collision_monitor`."""
    nav2_namespace: str = ""
    """The namespace of a Nav2 stack whose goals an emergency stop cancels."""


class RobotSimParameters(_InCity, _Seeded, _OnMap, SimulatorSettings):
    stamped: bool = False
    """Whether the simulated robot takes `cmd_vel` as TwistStamped and not Twist."""
    gps: bool = True
    """Whether the simulated robot has a GPS receiver."""
    view: ViewSettings = PAPER_VIEW
    """The camera in a photographed city, as YAML like the setting `view`."""
    start: Place | None = None
    """Where the simulated robot starts, as [LAT, LNG]; by default a random node."""
    speedup: float = Field(default=1.0, ge=0.5, le=1e4)
    """How much faster than real time `/clock` may run."""
    camera_hz: float = Field(default=5.0, gt=0, le=10)
    """Camera frames in a simulated second."""


class VisualizerParameters(_OnMap, CodeSettings):
    city: str = ""
    """The city's folder, unless there is a board."""
    board: Board | None = None
    """GridWorld's board, as YAML."""
    view: ViewSettings = PAPER_VIEW
    """The agent's camera, as YAML like the setting `view`."""
    goal_radius_m: float = Field(default=100.0, ge=1)
    """The radius of the ring around a goal."""
    rate_hz: float = Field(default=10.0, gt=0, le=60)
    """The most drawings a second."""


class ViewerParameters(_OnMap):
    city: str = ""
    """The city's folder. Without one, `viz/picture` replaces the map."""
    goal_radius_m: float = Field(default=100.0, ge=1)
    """The radius of the ring around a goal, unless the agent is a robot."""
    port: int = Field(default=0, ge=0, le=65535)
    """The page's port; 0 derives one from the ROS domain and namespace."""


class RecorderParameters(NodeParameters):
    out: str = Field(min_length=1)
    """A new bag: one file if its name ends in .mcap, and otherwise a folder."""


class Nav2ActionsParameters(NodeParameters):
    tolerance_m: float = Field(default=5.0, gt=0)
    """A pose that lies further from the streets, or from a taught path, is refused."""
    stop_on_failure: bool = False
    """Whether a missed waypoint aborts its action, or the next one is tried."""
