"""The steps a second that a run's training could reach if it did nothing but multiply matrices.

Usage: python benchmarks/arithmetic_limit.py RUN...

A step takes four times the operations of acting: once to act, and three times to learn.
"""

import sys
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode

from citynav.agents.actor import Actor
from citynav.learning.in_process import World
from citynav.learning.run import open_run

_CHANNELS = 256


def peak_flops(dtype: torch.dtype) -> float:
    """Of a large convolution on every core. On AMD's, PyTorch's float32 `matmul` is far slower."""
    maps = torch.randn(32, _CHANNELS, 32, 32).to(dtype, memory_format=torch.channels_last)
    kernel = torch.randn(_CHANNELS, _CHANNELS, 3, 3).to(dtype, memory_format=torch.channels_last)
    best_s = min(timeit.repeat(lambda: torch.conv2d(maps, kernel), number=1, repeat=10))
    return 2 * kernel.numel() * 32 * 30 * 30 / best_s


def step_flops(folder: str) -> float:
    run, cpu = open_run(folder), torch.device("cpu")
    world, actor = World(run, 0, cpu), Actor(run.weights, cpu, 0, training=True)
    with FlopCounterMode(display=False) as counter:
        world.step(actor, with_views=False)
    return 4 * counter.get_total_flops() / run.config.world.agents


def main(*folders: str) -> None:
    peaks = {dtype: peak_flops(dtype) for dtype in (torch.float32, torch.bfloat16)}
    for folder in folders:
        flops = step_flops(folder)
        for dtype, peak in peaks.items():
            print(
                f"{folder}, {dtype}: {flops / 1e6:.1f} MFLOP a step at {peak / 1e9:.0f} GFLOP/s"
                f" is {peak / flops:,.0f} steps a second"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
