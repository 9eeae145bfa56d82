import pytest

from citynav.importers.bags.reader import open_bags
from citynav.importers.source import Reading


@pytest.fixture
def shots_of():
    def read(*paths, **options):
        with open_bags(paths, Reading(**options)) as [recording]:
            return recording.shots

    return read
