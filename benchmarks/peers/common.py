"""What both peers share: an environment that costs nothing, the options, and the stopwatch."""

import argparse
import json
import time

import gymnasium
import numpy as np
import torch

GOAL_SIZE, ACTIONS, UNROLL_STEPS, EPISODE_STEPS = 37, 5, 50, 1000


class FreeViews(gymnasium.Env):
    """The courier's spaces. Its views are noise made beforehand, with channels first."""

    action_space = gymnasium.spaces.Discrete(ACTIONS)
    observation_space = gymnasium.spaces.Dict(
        obs=gymnasium.spaces.Box(0, 255, (3, 84, 84), np.uint8),
        goal=gymnasium.spaces.Box(0, 1, (GOAL_SIZE,), np.float32),
    )

    def __init__(self, *_: object, **__: object) -> None:
        self._seen, self._steps = [self.observation_space.sample() for _ in range(8)], 0

    def reset(self, **_: object) -> tuple[dict, dict]:
        self._steps = 0
        return dict(self._seen[0]), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._steps += 1
        seen = dict(self._seen[self._steps % len(self._seen)])
        return seen, float(action == 0), False, self._steps >= EPISODE_STEPS, {}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=24, help="From the first update on.")
    parser.add_argument("--agents", type=int, default=64)
    parser.add_argument("--batch-unrolls", type=int, default=16)
    parser.add_argument("--workers", type=int, default=0, help="Processes that only collect.")
    parser.add_argument("--bf16", action="store_true", help="For the encoder and the LSTMs.")
    return parser.parse_args()


def encode(layers: torch.nn.Module, pixels: torch.Tensor, bf16: bool) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, bf16):
        dtype = torch.bfloat16 if bf16 else torch.float32
        return layers(pixels.to(dtype, memory_format=torch.channels_last)).float()


def encoder_layers() -> torch.nn.Module:
    nn = torch.nn
    convolutions = nn.Conv2d(3, 16, 8, 4), nn.ReLU(True), nn.Conv2d(16, 32, 4, 2), nn.ReLU(True)
    layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(True))
    return layers.to(memory_format=torch.channels_last)


class Stopwatch:
    """Steps trained on a second, over all but the first third of the time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._marks: list[tuple[float, int]] = []

    def mark(self, steps: int) -> bool:
        """True once the time is up."""
        if steps > (self._marks[-1][1] if self._marks else 0):
            self._marks.append((time.monotonic(), steps))
        return len(self._marks) > 3 and self._marks[-1][0] - self._marks[0][0] > self._seconds

    def print(self) -> None:
        (start_s, before), (end_s, after) = self._marks[len(self._marks) // 3], self._marks[-1]
        print(json.dumps({"steps_per_second": round((after - before) / (end_s - start_s))}))
