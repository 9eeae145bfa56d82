"""IMPALA: rollouts, V-trace, the losses, and the learner that takes a step on them."""
