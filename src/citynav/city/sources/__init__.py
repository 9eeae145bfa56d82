"""Where street graphs come from: one module for each source."""
