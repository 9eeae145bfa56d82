# IMPALA from rewards and the paper's heading loss, with no survey and no teacher, tuned for a
# small machine and a few hundred nodes.
minutes: 30
world:
  agents: 64
  episode_steps: 399
  stagger_steps: 10
network:
  dropout: 0.0
  normalise: true
learner:
  unroll_steps: 10
  optimiser: adam
  learning_rate: 0.001
  discount: 0.95
  value_cost: 0.5
  entropy_cost: 0.02
  heading_cost: 0.3
