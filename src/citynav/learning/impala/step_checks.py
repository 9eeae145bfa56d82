"""Whether a step from another process is safe to learn from."""

import torch

from citynav.agents.networks.citynav import HIDDEN, STATE_SHAPE, CityNav
from citynav.envs.streets import ACTIONS
from citynav.errors import CitynavError
from citynav.learning.impala.rollouts import Step
from citynav.perception.features import DESCRIPTOR_SIZE


def check_step(step: Step, agents: int, network: CityNav, goal_size: int, nodes: int) -> None:
    """For a world of that many `nodes`, or cells."""
    shapes: dict[str, tuple[int, ...]]
    shapes = {"goal_code": (goal_size,), "xy_m": (2,), "views": network.view_shape}
    shapes |= {"features": (network.encoder.out_features,), "state": STATE_SHAPE, "keep": (HIDDEN,)}
    shapes["descriptor"] = (DESCRIPTOR_SIZE,)
    if (step.policy_output.descriptor is None) != (network.descriptor is None):
        raise CitynavError("the decision is that of another encoder")
    counts = {"node": nodes, "goal_node": nodes, "action": ACTIONS}
    types = {
        "action": torch.int64,
        "version": torch.int64,
        "keep": torch.bool,
        "descriptor": torch.float32,
    }
    fields = step.poses._asdict() | step.task_step._asdict() | step.policy_output._asdict()
    for name, given in (fields | {"views": step.views}).items():
        if given is None:
            continue
        values, shape = torch.as_tensor(given), (agents, *shapes.get(name, ()))
        if values.shape != shape or values.dtype != types.get(name, values.dtype):
            raise CitynavError(f"{name} is {values.dtype} {tuple(values.shape)}, for {shape}")
        if values.is_floating_point() and not values.sum().isfinite():
            raise CitynavError(f"{name} is not finite")
        if name in counts and not 0 <= values.min() <= values.max() < counts[name]:
            raise CitynavError(f"{name} is not from 0 to {counts[name] - 1}")
