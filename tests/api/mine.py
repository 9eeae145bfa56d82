"""A researcher's own file."""

import numpy as np
import torch
from torch import nn

import citynav


class Awkward(nn.Module):
    """Batch norm, dropout, a lazy layer, shared and unused weights, and an unsaved buffer."""

    out_features = 24

    def __init__(self, view_shape, channels=4):
        super().__init__()
        self.register_buffer("scale", torch.tensor(1 / 255), persistent=False)
        self.unused, twice = nn.Linear(2, 2), nn.Linear(24, 24)
        convolutions = (
            nn.Conv2d(view_shape[2], channels, 8, 8),
            nn.BatchNorm2d(channels),
            nn.Flatten(),
        )
        self.layers = nn.Sequential(*convolutions, nn.LazyLinear(24), twice, nn.Dropout(), twice)

    def forward(self, views):
        return self.layers(views.permute(0, 3, 1, 2) * self.scale)


class Miscounted(Awkward):
    out_features = 25


class Broken(nn.Module):
    def __init__(self, view_shape):
        raise KeyError("depth")


class TurnRight(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action
        self.head = nn.Linear(24, 1)

    def forward(self, rollout, outputs):
        east = self.head(outputs.features)[..., 0] - rollout.xy_m[..., 0] / 1000
        return {"right": -outputs.logits.log_softmax(-1)[..., self.action], "east": east.square()}


class Shaped(nn.Module):
    """A loss of 2 for each step and agent, in the shape that `reshape` gives it."""

    reshape = None

    def forward(self, rollout, outputs):
        return {"two": Shaped.reshape(0 * outputs.value + 2)}


class ThreeSteps(citynav.Task):
    """No goal, and an episode that ends after three actions."""

    ends_episodes = True

    def reset(self):
        self.steps = np.zeros(self.agents, int)

    def encode_goals(self, nodes):
        return np.ones((len(nodes), 3))

    def step(self, poses):
        self.steps = np.where(poses.first, 0, self.steps + 1)
        return self.outcome(self.steps / 6, terminal=self.steps == 3)


class Unannounced(ThreeSteps):
    ends_episodes = False

    def step(self, poses):
        return self.outcome(0, terminal=True)


class Lost(ThreeSteps):
    def step(self, poses):
        return self.outcome(np.nan)


class Tolled(citynav.CourierTask):
    def step(self, poses):
        task_step = super().step(poses)
        return task_step._replace(reward=task_step.reward - 0.25)
