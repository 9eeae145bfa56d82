"""Check that several learners make the same updates as one that has all their rollouts.

Usage: torchrun --nproc-per-node 2 benchmarks/learners_match.py CITY [DEVICE]
"""

import copy
import json
import sys

import torch
from torch.nn.utils import parameters_to_vector

from citynav.agents.actor import Actor
from citynav.agents.devices import pick_device
from citynav.agents.network import CityNav, NetworkSettings
from citynav.agents.weights import Weights
from citynav.city.store import open_city
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.learning.distributed import ProcessGroup
from citynav.learning.impala import Learner, LearnerSettings
from citynav.learning.rollouts import Rollout, RolloutBuffer, step_of

UPDATES, UNROLL_STEPS = 3, 5


def rollout(now: Simulation, actor: Actor) -> Rollout:
    buffer = RolloutBuffer(UNROLL_STEPS)
    while True:
        views, poses, told = now.views(), now.poses, now.task_step
        policy_output = actor.act(views, told.goal_code, told.reward, poses.first)
        now.step(policy_output.action.numpy())
        if whole := buffer.add(step_of(views, poses, told, policy_output)):
            return whole


def flat(network: CityNav) -> torch.Tensor:
    return parameters_to_vector(each.detach().contiguous() for each in network.parameters())


def main(folder: str, device_name: str = "cpu") -> None:
    city, device = open_city(folder), pick_device(device_name)
    learners, settings = ProcessGroup(device), LearnerSettings(unroll_steps=UNROLL_STEPS)
    torch.manual_seed(learners.rank)
    shared = CityNav([len(city.landmarks)], NetworkSettings()).to(device)
    with learners.joined("match"):
        learners.broadcast(shared.state_dict().values())
        lone, start = copy.deepcopy(shared), flat(shared)
        member, single = Learner(shared, settings, device), Learner(lone, settings, device)
        learners.sum_gradients(member.optimiser)
        actor = Actor(Weights.of(lone, version=0), device, 0, training=True)
        now = Simulation(city, WorldSettings(agents=8), TaskSettings(), 0)
        for _ in range(UPDATES):
            batch = [rollout(now, actor) for _ in range(learners.size)]
            member.update([batch[learners.rank]], 0.0)
            single.update(batch, 0.0)
    moved, apart = (float((flat(lone) - other).abs().max()) for other in (start, flat(shared)))
    print(json.dumps({"learner": learners.rank, "moved": moved, "apart": apart}))


if __name__ == "__main__":
    main(*sys.argv[1:])
