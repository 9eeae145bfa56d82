# For an agent that will drive a robot, and so must go right up to its goals.
preset: default
minutes: 10
task:
  goal_radius_m: 15.0
