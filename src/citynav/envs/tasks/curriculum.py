"""The paper's two-phase curriculum, counted in agent steps."""

import math

from pydantic import Field

from citynav.settings import Settings


class Curriculum(Settings):
    start_range_m: float = Field(default=500.0, gt=0)
    """How far away a goal may be in phase 1."""
    phase1_steps: int = Field(default=0, ge=0)
    """Agent steps for which goals stay within the start range."""
    phase2_steps: int = Field(default=0, ge=0)
    """Agent steps over which the range then grows linearly to the whole city."""

    def goal_range_m(self, steps: int, city_span_m: float) -> float:
        if steps >= self.phase1_steps + self.phase2_steps:
            return math.inf
        extra_m = max(city_span_m - self.start_range_m, 0)
        return self.start_range_m + self.share_grown(steps) * extra_m

    def share_grown(self, steps: int) -> float:
        """From 0 in phase 1 to 1 at the end of phase 2."""
        if steps >= self.phase1_steps + self.phase2_steps:
            return 1.0
        return max(steps - self.phase1_steps, 0) / max(self.phase2_steps, 1)
