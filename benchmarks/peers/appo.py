"""Sample Factory's APPO with CityNav's encoder and two LSTMs of 256."""

import tempfile

import torch
from common import (
    GOAL_SIZE,
    UNROLL_STEPS,
    FreeViews,
    Stopwatch,
    encode,
    encoder_layers,
    read_options,
)
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.core import ModelCoreRNN
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner


class Views(Encoder):
    def __init__(self, cfg: object, _space: object) -> None:
        super().__init__(cfg)
        self.layers = encoder_layers()

    def forward(self, seen: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([encode(self.layers, seen["obs"], self.cfg.bf16), seen["goal"]], 1)

    def get_out_size(self) -> int:
        return 256 + GOAL_SIZE


class Lstms(ModelCoreRNN):
    def forward(self, features: torch.Tensor, state: torch.Tensor) -> tuple:
        with torch.autocast("cpu", torch.bfloat16, self.cfg.bf16):
            hidden, state = super().forward(features, state)
        return hidden.float(), state.float()


class Timer(AlgoObserver):
    def __init__(self, stopwatch: Stopwatch, round_steps: int) -> None:
        self._stopwatch, self._round_steps = stopwatch, round_steps

    def on_training_step(self, runner: Runner, _iteration: int) -> None:
        steps = runner.env_steps.get(0, 0)
        # Updates come in bursts, so only whole rounds of collecting and learning are marked.
        if steps % self._round_steps == 0 and self._stopwatch.mark(steps):
            runner.cfg.train_for_env_steps = 0


def main(folder: str) -> None:
    options = read_options()
    workers = max(options.workers, 1)
    register_env("free", FreeViews)
    global_model_factory().register_encoder_factory(Views)
    global_model_factory().register_model_core_factory(Lstms)
    settings = {
        "env": "free",
        "train_dir": folder,
        "device": "cpu",
        "serial_mode": not options.workers,
        "async_rl": bool(options.workers),
        "batched_sampling": True,
        "num_workers": workers,
        "num_envs_per_worker": options.agents // workers,
        "worker_num_splits": 2 if options.workers else 1,
        "rollout": UNROLL_STEPS,
        "recurrence": UNROLL_STEPS,
        "batch_size": options.batch_unrolls * UNROLL_STEPS,
        "num_batches_per_epoch": options.agents // options.batch_unrolls,
        "num_epochs": 1,
        "policy_initialization": "torch_default",
        "rnn_type": "lstm",
        "rnn_size": 256,
        "rnn_num_layers": 2,
        "obs_scale": 255,
        "normalize_input": False,
        "normalize_returns": False,
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    cfg = parse_full_cfg(parse_sf_args(arguments)[0], arguments)
    cfg.bf16 = options.bf16
    stopwatch, (_, runner) = Stopwatch(options.seconds), make_runner(cfg)
    runner.register_observer(Timer(stopwatch, options.agents * UNROLL_STEPS))
    runner.init()
    runner.run()
    stopwatch.print()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
