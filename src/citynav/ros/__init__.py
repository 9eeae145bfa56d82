"""The ROS 2 nodes, their messages, and the graph that they form."""
