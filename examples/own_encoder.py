"""Train the agent with an encoder of your own, at a view size of your own.

Usage: python examples/own_encoder.py [CITY [STEPS]]
"""

import sys
import tempfile
from pathlib import Path

from torch import Tensor, nn

import citynav


class Tiny(nn.Module):
    """It is built with the view's shape and its arguments, and gives `out_features` numbers."""

    out_features = 128

    def __init__(self, view_shape: tuple[int, int, int], filters: int) -> None:
        super().__init__()
        height, width, channels = view_shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, filters, kernel_size=8, stride=8),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(filters * (height // 8) * (width // 8), self.out_features),
            nn.LayerNorm(self.out_features),
            nn.ReLU(),
        )

    def forward(self, views: Tensor) -> Tensor:
        """Features `[B, 128]` of uint8 views `[B, H, W, 3]`."""
        return self.layers(views.permute(0, 3, 1, 2) / 64 - 2)


def main(scratch: Path, city: str = "", steps: str = "60000") -> None:
    town = citynav.open_city(city) if city else citynav.generate_city(scratch / "town", nodes=200)
    settings = {"network.encoder": "own_encoder:Tiny", "view.size_px": 64, "world.agents": 32}
    settings |= {"network.encoder_arguments": {"filters": 16}}
    run = citynav.train(scratch / "run", town, steps=int(steps), settings=settings)

    # A stored run imports nothing unless it is told that it may.
    agent = citynav.load_agent(run, trust=["own_encoder:Tiny"])
    print(agent.module.encoder)
    print(citynav.evaluate(agent, episodes=4, change="mixed"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
