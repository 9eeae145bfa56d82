"""Learning to navigate cities without a map.

The public Python interface is what this module exports, and the Gymnasium environments that
importing it registers. The subpackages are internal.
"""

from os import PathLike
from typing import TYPE_CHECKING

import gymnasium

from citynav.envs.grid.classic import GridWorld
from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.agents.agent import Agent

__all__ = ["CitynavError", "GridWorld", "load_agent"]

gymnasium.register(
    "citynav/Courier-v0",
    entry_point="citynav.envs.gym.courier:CourierEnv",
    vector_entry_point="citynav.envs.gym.courier:CourierVectorEnv",
)
gymnasium.register("citynav/StreetLearn-v0", "citynav.envs.gym.streetlearn:StreetLearnEnv")
gymnasium.register(
    "citynav/GridWorld-v0",
    entry_point="citynav.envs.gym.grid:GridEnv",
    vector_entry_point="citynav.envs.gym.grid:GridVectorEnv",
)


def load_agent(
    run: str | PathLike[str],
    *,
    city: str | PathLike[str] | None = None,
    device: str = "cpu",
    seed: int = 0,
) -> "Agent":
    """The newest agent in a run's folder. `seed` decides how its actions are sampled.

    Of several cities that it knows, it drives in the folder `city`, or else in the last.
    """
    # Imported here so that the simulator and its nodes never load PyTorch.
    from citynav.agents.agent import Agent

    return Agent(run, city, device, seed)
