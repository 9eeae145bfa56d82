"""A robot's sensors, localiser, navigator and simulator, free of ROS."""
