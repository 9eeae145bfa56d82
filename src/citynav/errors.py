"""The one exception that citynav raises for bad input."""

EXPLAINED_STATUS = 3  # a node exits with this once it has printed why


class CitynavError(ValueError):
    """Bad input. The message is one line that names the file or option and the cause."""
