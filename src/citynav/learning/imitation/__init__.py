"""Learning from the street graph, which the paper does not do.

`survey` is supervised pretraining, `teacher` imitation of the oracle (DAgger), and `drill` goal
relabelling.
"""
