# Imitation of the oracle, which knows the street graph. `survey` is the pretraining, and `teacher`
# is the imitation while the agents drive.
method: guided
minutes: 20
world:
  agents: 128
  # With its last observation an episode is 40 unrolls, so none starts inside an unroll.
  episode_steps: 399
  stagger_steps: 10
network:
  encoder: resnet18
  goal_action: true
  dropout: 0.0
  normalise: true
learner:
  unroll_steps: 10
  reuse_features: false
  optimiser: adam
  learning_rate: 0.0015
  policy_cost: 0.1
  value_cost: 0.02
  entropy_cost: 0.0
  heading_cost: 0.1
survey:
  share: 0.7
  batch_views: 512
  walks_after_views: 4000
  learning_rate: 0.003
teacher:
  place_cost: 1.0
