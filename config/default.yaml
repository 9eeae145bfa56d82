# IMPALA on the agents' own experience, with shaped rewards and auxiliary losses.
method: impala
minutes: 10
world:
  agents: 128
  # With its last observation an episode is 20 unrolls, so none starts inside an unroll.
  episode_steps: 199
  stagger_steps: 10
  # Two real visits differ far more than a view and its augmented copy.
  photo_error_scale: 4.0
task:
  # The shaped rewards take their place.
  early_reward_radius_m: 0
network:
  encoder: auto
  perceptron_width: 1024
  goal_action: true
  reward_input: false
  dropout: 0.0
  normalise: true
learner:
  unroll_steps: 10
  # An agent that finds its way seldom sees the same view twice.
  reuse_features: false
  optimiser: soap
  learning_rate: 0.008
  discount: 0.9
  trace_decay: 0.5
  policy_cost: 6.0
  value_cost: 0.4
  entropy_cost: 0.3
  barrier_cost: 0.2
  heading_cost: 0.5
shaping: {}
auxiliary: {}
