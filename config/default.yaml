# Guided: a survey, then IMPALA with a teacher. Learns a few thousand nodes in minutes.
minutes: 20
world:
  agents: 128
  # With its last observation an episode is 40 unrolls, so none starts inside an unroll.
  episode_steps: 399
  stagger_steps: 10
network:
  encoder: auto
  dropout: 0.0
  normalise: true
learner:
  unroll_steps: 10
  # A guided agent soon stops seeing the same view twice.
  reuse_features: false
  optimiser: adam
  learning_rate: 0.0015
  policy_cost: 0.1
  value_cost: 0.02
  entropy_cost: 0.0
  heading_cost: 0.1
survey: {}
teacher: {}
# Only with a pretrained encoder. With no route table its survey has more to teach, and ends with walks.
if_pretrained:
  network:
    goal_action: true
  survey:
    share: 0.7
    batch_views: 512
    walks_after_views: 4000
    learning_rate: 0.003
  teacher:
    place_cost: 1.0
# On top of those, unless network.route_table is false, or there is no survey or no teacher.
if_route_table:
  minutes: 5
  network:
    route_table: true
    perceptron_width: 128
  learner:
    learning_rate: 0.004
  survey:
    share: 0.08
    batch_views: 128
    walks_after_views: null
  teacher:
    place_cost: 0.0
    temperature: 1.5
