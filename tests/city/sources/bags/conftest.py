import pytest

from citynav.city.sources.bags.reader import open_bags
from citynav.city.sources.source import Reading


@pytest.fixture
def shots_of():
    def read(*paths, **options):
        with open_bags(paths, Reading(**options)) as [recording]:
            return recording.shots

    return read
