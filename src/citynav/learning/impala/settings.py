"""The settings under `learner`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from citynav.settings import Settings
from citynav.user_classes import checked_arguments, checked_name


class LearnerSettings(Settings):
    unroll_steps: int = Field(default=50, ge=1, le=1000)
    """Actions of each agent in one update."""
    max_lag: int = Field(default=1, ge=1, le=16)
    """Most updates by which the acting weights may trail the learner's; the policy waits."""
    reuse_features: bool = True
    """On the CPU, encode a view that repeats under the same weights only once. No sum changes."""
    optimiser: Literal["rmsprop", "adam"] = "rmsprop"
    """`rmsprop` is TensorFlow's, with decay 0.99 and epsilon 0.1."""
    learning_rate: float = Field(default=0.001, gt=0)
    """At the start; it falls linearly to zero."""
    anneal_steps: int | None = Field(default=None, ge=1)
    """Agent steps at which the learning rate reaches zero; null means at the end of the run."""
    discount: float = Field(default=0.99, ge=0, le=1)
    """For each step."""
    clip_rewards: bool = True
    """To between -1 and 1, in the loss."""
    policy_cost: float = Field(default=1.0, ge=0)
    """Weight of V-trace's policy gradient."""
    value_cost: float = Field(default=0.5, ge=0)
    """Weight of half the squared error against V-trace's targets."""
    entropy_cost: float = Field(default=0.004, ge=0)
    """Weight of the bonus for the policy's entropy."""
    heading_cost: float = Field(default=1.0, ge=0)
    """Weight of naming the agent's heading from the goal LSTM."""
    extra_loss: str | None = None
    """A loss of your own, as MODULE:CLASS."""
    extra_loss_arguments: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""
    extra_cost: float = Field(default=1.0, ge=0)
    """Its weight."""

    @field_validator("extra_loss", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        return given if given is None else checked_name("learner.extra_loss", given)

    @field_validator("extra_loss_arguments")
    @classmethod
    def _storable(cls, given: Any) -> Any:
        return checked_arguments("learner.extra_loss_arguments", given)
