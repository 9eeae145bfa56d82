"""A robot's side of the task, free of ROS: its senses, its motion, and a simulated one."""
