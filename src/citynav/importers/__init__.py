"""From maps and recordings to cities: a module or package for each source, and `assembly`."""
