# Preset default for the short runs of `citynav experiments`, which need more and larger updates.
world:
  agents: 64
learner:
  learning_rate: 0.012
