# For `citynav experiments --config`. Small batches give a short run enough updates to converge.
network:
  encoder: resnet18
world:
  agents: 32
survey:
  share: 0.5
