from recordings import new_bag, pavement, taught  # noqa: F401
