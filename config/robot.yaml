# `default`, for an agent that will drive a robot: off the nodes, imprecisely, and right up to its goals.
preset: default
minutes: 30
roaming: {}
task:
  goal_radius_m: 15.0
# A route table knows the ways between nodes, and not what it costs to stand off them.
network:
  route_table: false
