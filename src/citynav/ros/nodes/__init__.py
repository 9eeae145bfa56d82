"""One node a module. Each is a thin shell over classes that know nothing of ROS."""
