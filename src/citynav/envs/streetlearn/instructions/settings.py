"""The instruction games' options, under StreetLearn's names."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from citynav.envs.streetlearn.instructions.generation import MAX_INSTRUCTIONS, MAX_ROUTES
from citynav.envs.tasks.task import TaskSettings


class InstructionSettings(TaskSettings):
    instruction_file: Path | None = None
    """Routes in StreetLearn's format. Without one, they are generated."""
    route_count: int = Field(default=1000, ge=1, le=MAX_ROUTES)
    """How many routes are generated."""
    route_seed: int = Field(default=0, ge=0)
    """Decides the generated routes."""
    num_instructions: int = Field(default=5, ge=1, le=MAX_INSTRUCTIONS)
    """Of a route with more, only the last so many are played."""
    max_instructions: int = Field(default=5, ge=1, le=MAX_INSTRUCTIONS)
    """Thumbnails are padded to one more than this. No generated route has more instructions."""
    reward_at_waypoint: float = Field(default=0.5, ge=-1e6, le=1e6)
    reward_at_goal: float = Field(default=1.0, ge=-1e6, le=1e6)
    max_reward_per_cone: float = Field(default=0.49, ge=-1e6, le=1e6)
    """Early rewards grow to this at the next waypoint."""
    cone_radius_meters: float = Field(default=50.0, ge=0)
    """Early rewards begin this near the next waypoint."""
    calculate_ground_truth: bool = False
    """Whether `info` tells the next node on the way, and the turn towards it."""
    instruction_curriculum_type: Literal[0, 1, 2, 3] = 0
    """What the curriculum limits: nothing, a route's length, its instructions, or both."""
    curriculum_num_instructions_part_1: int = Field(default=2, ge=1)
    """How many instructions a route may have in phase 1."""
    curriculum_bin_distance: float = Field(default=100.0, ge=1e-3)
    """The limit on a route's length is rounded up to a multiple of these metres."""
    curriculum_frame_cap: bool = False
    """Whether episodes grow longer with the curriculum."""
    curriculum_frame_cap_part_1: int = Field(default=100, ge=1)
    """Actions in an episode of phase 1."""

    @model_validator(mode="after")
    def _check(self) -> "InstructionSettings":
        if self.num_instructions > self.max_instructions:
            raise ValueError(
                f"num_instructions is {self.num_instructions}: raise max_instructions,"
                f" which is {self.max_instructions}, or lower it"
            )
        if self.instruction_file and (
            given := self.model_fields_set & {"route_count", "route_seed"}
        ):
            raise ValueError(f"{min(given)} is for generated routes, and not an instruction_file")
        return self
