"""The one exception that citynav raises for bad input."""


class CitynavError(ValueError):
    """Bad input. The message is one line that names the file or option and the cause."""
