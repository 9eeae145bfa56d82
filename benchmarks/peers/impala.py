"""RLlib's IMPALA with CityNav's encoder and two LSTMs of 256."""

import os
from pathlib import Path

import numpy as np
import ray
import torch
from common import (
    ACTIONS,
    GOAL_SIZE,
    UNROLL_STEPS,
    FreeViews,
    Stopwatch,
    encode,
    encoder_layers,
    read_options,
)
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule


class Network(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        self.layers = encoder_layers()
        self.lstm = torch.nn.LSTM(256 + GOAL_SIZE, 256, num_layers=2, batch_first=True)
        self.policy, self.value = torch.nn.Linear(256, ACTIONS), torch.nn.Linear(256, 1)

    def get_initial_state(self) -> dict[str, np.ndarray]:
        return {name: np.zeros((2, 256), np.float32) for name in "hc"}

    def _forward(self, batch: dict, **_: object) -> dict:
        seen = batch[Columns.OBS]
        bf16 = self.model_config["bf16"]
        # The features are scaled in place of the pixels, which spares the peer a pass over them.
        features = encode(self.layers, seen["obs"].flatten(0, 1), bf16) / 255
        joined = torch.cat([features.unflatten(0, seen["obs"].shape[:2]), seen["goal"]], -1)
        state = [batch[Columns.STATE_IN][name].transpose(0, 1).contiguous() for name in "hc"]
        with torch.autocast("cpu", torch.bfloat16, bf16):
            hidden, state = self.lstm(joined, state)
        hidden, h, c = (each.float() for each in (hidden, *state))
        return {
            Columns.ACTION_DIST_INPUTS: self.policy(hidden),
            Columns.STATE_OUT: {"h": h.transpose(0, 1), "c": c.transpose(0, 1)},
            Columns.EMBEDDINGS: hidden,
        }

    def compute_values(self, batch: dict, embeddings: torch.Tensor | None = None) -> torch.Tensor:
        hidden = self._forward(batch)[Columns.EMBEDDINGS] if embeddings is None else embeddings
        return self.value(hidden)[..., 0]


def main() -> None:
    options = read_options()
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    ray.init(address="local", include_dashboard=False)
    model = {"max_seq_len": UNROLL_STEPS, "bf16": options.bf16}
    algorithm = (
        IMPALAConfig()
        .environment(FreeViews, disable_env_checking=True)
        .env_runners(
            num_env_runners=options.workers,
            num_envs_per_env_runner=options.agents // max(options.workers, 1),
            rollout_fragment_length=UNROLL_STEPS,
            num_cpus_per_env_runner=0,
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=options.batch_unrolls * UNROLL_STEPS)
        .reporting(min_time_s_per_iteration=2)
        .rl_module(rl_module_spec=RLModuleSpec(Network, model_config=model))
        .build_algo()
    )
    stopwatch, steps = Stopwatch(options.seconds), 0
    while not stopwatch.mark(steps):
        learned = algorithm.train().get("learners", {}).get("__all_modules__", {})
        steps = learned.get("num_env_steps_trained_lifetime", steps)
    stopwatch.print()
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main()
