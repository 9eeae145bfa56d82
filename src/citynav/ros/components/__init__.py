"""The base classes and parts that the nodes are built from."""
