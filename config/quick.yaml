# `default` in a fraction of the time, and less sure on a bad day: routes are learned on places.
preset: default
minutes: 5
if_pretrained:
  network:
    perceptron_width: 256
  survey:
    on_places: true
    share: 0.75
    walks_after_views: null
    learning_rate: 0.004
  teacher:
    drill_goals: 6
    place_cost: 0.1
  learner:
    learning_rate: 0.0005
