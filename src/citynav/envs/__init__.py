"""The street world and the courier task, batched and free of ROS."""
