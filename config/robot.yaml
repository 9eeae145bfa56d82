# `default`, for an agent that will drive a robot: off the nodes, imprecisely, in other light.
preset: default
minutes: 30
roaming: {}
