"""Train Stable-Baselines3's PPO on the courier task, and score it as `citynav eval` would.

It needs `pip install stable-baselines3`. So few steps show the way, and teach it little.

Usage: python examples/stable_baselines.py [CITY [STEPS]]
"""

import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from stable_baselines3 import PPO

import citynav


class Predictor:
    """`evaluate` takes anything with these two methods. Batches are quicker, if they serve."""

    batched = True

    def __init__(self, model: PPO) -> None:
        self.model = model

    def reset(self) -> None:
        """A policy with a memory would clear it here."""

    def act(self, observation: dict[str, np.ndarray], reward: np.ndarray) -> np.ndarray:
        return self.model.predict(observation)[0]


def main(scratch: Path, city: str = "", steps: str = "2048") -> None:
    town = citynav.open_city(city) if city else citynav.generate_city(scratch / "town", nodes=200)
    env = gymnasium.make("citynav/Courier-v0", city=town)
    model = PPO("MultiInputPolicy", env, n_steps=64, n_epochs=2, seed=0).learn(int(steps))
    print(citynav.evaluate(Predictor(model), town, episodes=4, change="mixed"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
