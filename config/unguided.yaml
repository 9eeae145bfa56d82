# IMPALA from the paper's rewards and heading loss alone, tuned for a small machine and a few
# hundred nodes.
minutes: 30
actor_groups: 1
world:
  agents: 32
  episode_steps: 199
  stagger_steps: 10
# The first goals lie so near that almost every step towards them earns an early reward.
curriculum:
  start_range_m: 220
  phase1_steps: 500000
  phase2_steps: 1500000
network:
  dropout: 0.0
  normalise: true
learner:
  unroll_steps: 10
  optimiser: adam
  learning_rate: 0.0008
  discount: 0.92
  entropy_cost: 0.025
  heading_cost: 0.1
