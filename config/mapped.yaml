# The baseline: a Bayes filter over place and bearing, and a planner on the street graph.
# Nothing is trained. The run ends when the city's features are computed, whatever `minutes` says.
method: mapped
minutes: 3
network:
  encoder: resnet18
