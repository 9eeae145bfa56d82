"""Learning to navigate cities without a map.

The public Python interface is what this module exports, and the Gymnasium environments that
importing it registers. The subpackages are internal.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

import gymnasium

from citynav.compat import VERSION
from citynav.envs.grid import GridWorld
from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.agents.agent import Agent
    from citynav.agents.network import Outputs
    from citynav.api import evaluate, load_agent, oracle, train
    from citynav.city.build import generate_city
    from citynav.city.store import City, open_city
    from citynav.envs.tasks import CourierTask, Task, TaskStep
    from citynav.envs.world import Poses
    from citynav.evaluation.policies import Policy
    from citynav.importers.importing import import_city
    from citynav.learning.rollouts import Rollout

__version__ = VERSION
__all__ = [
    "Agent",
    "City",
    "CitynavError",
    "CourierTask",
    "GridWorld",
    "Outputs",
    "Policy",
    "Poses",
    "Rollout",
    "Task",
    "TaskStep",
    "evaluate",
    "generate_city",
    "import_city",
    "load_agent",
    "open_city",
    "oracle",
    "train",
]

# Imported at first use, so that help comes at once and the simulator's nodes never load PyTorch.
_MODULES = {
    "agents.agent": ["Agent"],
    "agents.network": ["Outputs"],
    "api": ["evaluate", "load_agent", "oracle", "train"],
    "city.build": ["generate_city"],
    "importers.importing": ["import_city"],
    "city.store": ["City", "open_city"],
    "envs.tasks": ["CourierTask", "Task", "TaskStep"],
    "envs.world": ["Poses"],
    "evaluation.policies": ["Policy"],
    "learning.rollouts": ["Rollout"],
}

gymnasium.register(
    "citynav/Courier-v0",
    entry_point="citynav.envs.gym:CourierEnv",
    vector_entry_point="citynav.envs.gym:CourierVectorEnv",
)
gymnasium.register("citynav/StreetLearn-v0", "citynav.envs.streetlearn.gym:StreetLearnEnv")
gymnasium.register(
    "citynav/GridWorld-v0",
    entry_point="citynav.envs.gym:GridEnv",
    vector_entry_point="citynav.envs.gym:GridVectorEnv",
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would let every misspelt name pass

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return pkgutil.resolve_name(f"citynav.{module}:{name}")
        raise AttributeError(f"module 'citynav' has no attribute {name!r}")
