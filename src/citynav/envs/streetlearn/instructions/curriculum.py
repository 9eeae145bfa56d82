"""Which routes may be drawn, and how long an episode lasts, after so many steps."""

import math

import numpy as np

from citynav.envs.streetlearn.instructions.route import Route
from citynav.envs.streetlearn.instructions.settings import InstructionSettings
from citynav.envs.tasks.curriculum import Curriculum

_BY_LENGTH, _BY_INSTRUCTIONS = (1, 3), (2, 3)


class RouteCurriculum:
    def __init__(
        self, routes: list[Route], task: InstructionSettings, phases: Curriculum, episode_steps: int
    ) -> None:
        self._task, self._phases, self._episode_steps = task, phases, episode_steps
        self._length_m = np.array([route[-1].length_m for route in routes])
        self._instructions = np.array([len(route) - 1 for route in routes])

    def allowed(self, steps: int) -> np.ndarray:
        """The indices of the routes within the limits, or if there are none, of the easiest."""
        task, allowed = self._task, np.arange(len(self._length_m))
        if task.instruction_curriculum_type in _BY_INSTRUCTIONS:
            first = task.curriculum_num_instructions_part_1
            most = self._grown(steps, first, max(first, task.num_instructions))
            allowed = np.flatnonzero(self._instructions <= max(most, self._instructions.min()))
        if task.instruction_curriculum_type in _BY_LENGTH:
            bins = np.ceil(self._length_m[allowed] / task.curriculum_bin_distance)
            range_m = self._phases.goal_range_m(steps, self._length_m.max())
            most_bins = np.ceil(range_m / task.curriculum_bin_distance)
            allowed = allowed[bins <= max(most_bins, bins.min())]
        return allowed

    def episode_steps(self, steps: int) -> int:
        if not self._task.curriculum_frame_cap:
            return self._episode_steps
        first = min(self._task.curriculum_frame_cap_part_1, self._episode_steps)
        return self._grown(steps, first, self._episode_steps)

    def _grown(self, steps: int, first: int, last: int) -> int:
        return first + math.ceil(self._phases.share_grown(steps) * (last - first))
