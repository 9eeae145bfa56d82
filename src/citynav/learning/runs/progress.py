"""How far a run has come."""

from dataclasses import dataclass

from citynav.learning.runs.config import RunConfig

_FEWEST_TABLE_VIEWS = 320_000  # times `survey.share`: 800 updates under preset `default`


@dataclass
class Progress:
    steps: int = 0  # agent steps trained on
    updates: int = 0  # made from them
    seconds: float = 0.0
    survey_views: int = 0
    survey_seconds: float = 0.0  # at which the survey ended
    feature_seconds: float = 0.0  # of the seconds, spent before the survey began

    def world_steps(self, config: RunConfig) -> int:
        """All actors' and learners' steps in one city, which are what the curriculum counts."""
        return self.steps // config.worlds

    def of_survey(self, config: RunConfig) -> float:
        """From 0 to 1 or more. A survey that is over stays over, however the run is extended."""
        if config.survey is None or self.steps:
            return 1.0
        share = config.survey.share
        if config.steps:
            return self.survey_views / (config.steps * share / (1 - share))
        learning_s = 60 * (config.minutes or 0) - self.feature_seconds
        spent_s = self.seconds - self.feature_seconds
        done = spent_s / (share * learning_s) if learning_s > 0 else 1.0
        if config.network.route_table:
            # The table is never fitted again, and it teaches all that follows.
            return min(done, self.survey_views / (share * _FEWEST_TABLE_VIEWS * config.worlds))
        return done

    def of_schedule(self, config: RunConfig) -> float:
        """From 0 to 1, as the learner's rate falls to zero."""
        if steps := config.learner.anneal_steps or config.steps:
            return min(self.steps / steps, 1.0)
        driving_s = 60 * (config.minutes or 0) - self.survey_seconds
        return min((self.seconds - self.survey_seconds) / driving_s, 1.0) if driving_s > 0 else 1.0

    def of_run(self, config: RunConfig) -> float:
        """From 0 to 1 or more."""
        if config.minutes:
            return self.seconds / (60 * config.minutes)
        share = config.survey.share if config.survey else 0.0
        return share * min(self.of_survey(config), 1) + (1 - share) * self.steps / (
            config.steps or 1
        )

    def finished(self, config: RunConfig) -> bool:
        """Not before a first update, however short the time. A map is made in one go."""
        if config.agent == "mapped":
            return self.seconds > 0
        if config.steps:
            return self.steps >= config.steps
        return self.steps > 0 and self.of_run(config) >= 1
