"""Add a loss of your own: the goal LSTM must also tell where the agent is.

Usage: python examples/extra_loss.py [CITY [STEPS]]
"""

import sys
import tempfile
from pathlib import Path

from torch import Tensor, nn

import citynav


class Position(nn.Module):
    """Its weights are trained and saved with the run."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(256, 2)

    def forward(self, rollout: citynav.Rollout, outputs: citynav.Outputs) -> Tensor:
        """A loss `[T, B]`. The last of the T + 1 rows comes again in the next rollout."""
        guess_km = self.head(outputs.goal_hidden[:-1])
        return (guess_km - rollout.xy_m[:-1] / 1000).square().sum(dim=-1)


def main(scratch: Path, city: str = "", steps: str = "60000") -> None:
    town = citynav.open_city(city) if city else citynav.generate_city(scratch / "town", nodes=200)
    settings = {"learner.extra_loss": "extra_loss:Position", "learner.extra_cost": 2.0}
    settings |= {"network.encoder": "paper", "world.agents": 32}
    history = []
    run = citynav.train(
        scratch / "run", town, steps=int(steps), settings=settings, callback=history.append
    )

    losses = [update["loss/extra"] for update in history if "loss/extra" in update]
    print(f"the loss went from {losses[0]:.4f} to {losses[-1]:.4f} square kilometres")
    print(citynav.evaluate(run, episodes=4, change="mixed", trust=["extra_loss:Position"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
