# For an agent that will drive a robot: off the nodes, imprecisely, and right up to its goals.
preset: guided
minutes: 30
roaming: {}
task:
  goal_radius_m: 15.0
