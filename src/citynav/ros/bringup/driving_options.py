"""What a user chooses of a graph in which a trained agent drives."""

from pathlib import Path

from pydantic import Field

from citynav.agents.devices import DeviceName
from citynav.envs.waypoints import Stops
from citynav.settings import Settings


class DrivingOptions(Settings):
    run: Path
    """A trained run's folder."""
    city: Path | None = None
    """The city, if it has moved or the run knows several."""
    stops: Stops = ()
    """Goals to visit in turn: a CSV file of latitudes and longitudes."""
    set: tuple[str, ...] = ()
    """Parameters to change, as NODE.NAME=VALUE with spaces between them."""
    remap: tuple[str, ...] = ()
    """Topics to rename, as FROM:=TO with spaces between them."""
    record: Path | None = None
    """A new MCAP bag to write."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Of the start, the random goals and the sampled actions."""
    device: DeviceName = "auto"
    """Of the policy: auto, cpu or cuda."""
    trust: tuple[str, ...] = ()
    """The classes of your own that the run names and that may be imported, as MODULE:CLASS."""


class DriveOptions(DrivingOptions):
    pace: float = Field(default=5.0, ge=0.01, le=1000)
    """Steps a second."""
    namespace: str | None = None
    """Of the nodes; by default one of their own."""


class RobotOptions(DrivingOptions):
    simulate: bool = False
    """Start a simulated robot too."""
    speedup: float = Field(default=1.0, ge=0.5, le=1e4)
    """How much faster than real time the simulated robot may run."""
    day: int | None = Field(default=None, ge=0)
    """On which the simulated robot sees a rendered city."""
    visit: Path | None = None
    """Other pictures of the same streets, for the simulated robot to see."""
    goal_photo: Path | None = None
    """A photograph of the place to go to."""
    nav2: bool = False
    """Take names and a frame that Nav2 does not use, and send cmd_vel_nav only on a trip."""
    dry_run: bool = False
    """Start no driver: the agent acts on the camera's frames, and nothing moves."""
    use_sim_time: bool = False
    """Take the time from /clock, as for a bag or another simulator."""
    accept_hosts: bool = False
    """Also hear other hosts, any of which can then send goals."""
    namespace: str | None = None
    """Of the nodes; by default the root, or /sim for a simulated robot."""
