"""StreetLearn's protocol buffers, which are defined in `leveldb`."""

from citynav.importers.leveldb import Pano, StreetLearnGraph

__all__ = ["Pano", "StreetLearnGraph"]
