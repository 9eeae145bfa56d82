# Plain IMPALA on a 7x7 board, with a random start and goal and three moving obstacles.
minutes: 3
actor_groups: 1
gridworld:
  width: 7
  height: 7
  start_method: random
  goal_method: random
  obstacles:
    - {x: 1, y: 1, dir: 2}
    - {x: 5, y: 4, dir: 1}
    - {x: 3, y: 3, dir: 4}
world:
  agents: 64
  episode_steps: 50
network:
  dropout: 0.0
  heading: false
learner:
  unroll_steps: 5
  optimiser: adam
  learning_rate: 0.001
  discount: 0.9
  entropy_cost: 0.03
  clip_rewards: false
