# CityNav as Mirowski et al. (2018) trained it for NYU, with nothing added.
steps: 2000000000
actor_groups: 1
world:
  agents: 256
  episode_steps: 1000
task:
  goal_radius_m: 100
  early_reward_radius_m: 200
  landmark_alpha_per_m: 0.002
curriculum:
  start_range_m: 500
  # The paper gives two days of 500 million steps each, and not where phase 1 ends.
  phase1_steps: 500000000
  phase2_steps: 500000000
network:
  dropout: 0.5
  normalise: false
learner:
  unroll_steps: 50
  optimiser: rmsprop
  learning_rate: 0.001
  anneal_steps: 2000000000
  discount: 0.99
  policy_cost: 1.0
  value_cost: 0.5
  entropy_cost: 0.004
  heading_cost: 1.0
