"""What a GridWorld board is made of. Cells are (x, y) from the top left, with y downward."""

from typing import Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from citynav.settings import Settings

MAX_SIDE = 256
MAX_OBSTACLES = 1024

Cell = tuple[int, int]


class Obstacle(Settings):
    x: int
    y: int
    dir: int = Field(default=0, ge=0, le=4)
    """0 still, 1 up, 2 down, 3 left, 4 right."""
    method: str = "reflect"
    """`reflect` turns round at walls, `random` draws each direction, and any other keeps it."""
    include_state: bool = True
    """Whether an absolute state lists it."""


class Rewards(Settings):
    obstacle: float = -1.0
    """For ending a step on an obstacle."""
    goal: float = 1.0
    """For ending a step on the goal, unless an obstacle is on it."""
    alive: float = -0.1
    """Added to every step."""
    unavailable: float = -1.0
    """For walking into a wall, or for an unknown action."""


class Board(Settings):
    width: int = Field(default=7, ge=1, le=MAX_SIDE)
    height: int = Field(default=7, ge=1, le=MAX_SIDE)
    state_mode: Literal["relative", "absolute"] = "relative"
    relative_state_width: int = Field(default=2, ge=0, le=MAX_SIDE)
    start: Cell = (0, 0)
    goal: Cell | None = None
    start_method: Literal["left_top", "random"] = "left_top"
    goal_method: Literal["right_bottom", "random"] = "right_bottom"
    goal_included_in_state: bool = True
    dir_included_in_state: bool = True
    empty_code: Literal[0, 6] = 0
    obstacles: tuple[Obstacle, ...] = Field(default=(), max_length=MAX_OBSTACLES)
    rewards: Rewards = Rewards()

    @property
    def fixed_start(self) -> Cell | None:
        return None if self.start_method == "random" else self.start

    @property
    def fixed_goal(self) -> Cell | None:
        if self.goal_method == "random":
            return None
        return self.goal or (self.width - 1, self.height - 1)

    @property
    def surroundings_size(self) -> int:
        """Of a state without the goal's offset."""
        if self.state_mode == "relative":
            return (2 * self.relative_state_width + 1) ** 2
        listed = sum(obstacle.include_state for obstacle in self.obstacles)
        return 2 + listed * (2 + self.dir_included_in_state)

    @property
    def surroundings_values(self) -> range:
        least, greatest = (0, 9) if self.state_mode == "relative" else self.state_range
        return range(least, greatest + 1)

    @property
    def state_size(self) -> int:
        return self.surroundings_size + 2 * self.goal_included_in_state

    @property
    def state_range(self) -> tuple[int, int]:
        """The least and the greatest number in a state."""
        reach = max(self.width, self.height) - 1
        return -reach, max(reach, 9)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        ends = [("start", self.fixed_start), ("goal", self.fixed_goal)]
        for name, cell in [*ends, *(("obstacle", (o.x, o.y)) for o in self.obstacles)]:
            if cell and not (0 <= cell[0] < self.width and 0 <= cell[1] < self.height):
                raise ValueError(f"{name} {list(cell)} is off the {self.width}x{self.height} grid")
        taken = {(o.x, o.y) for o in self.obstacles} | {cell for _, cell in ends if cell}
        if self.width * self.height - len(taken) < sum(cell is None for _, cell in ends):
            raise ValueError("the grid has no free cell for a random start or goal")
        return self
