"""IMPALA, the guidance that can be added to it, and the runs that use them."""
