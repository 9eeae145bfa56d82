import numpy as np
import torch
from torch.testing import assert_close

from citynav.agents.actor import FeatureCache, ViewIndex
from citynav.perception.encoders import PaperEncoder


def test_one_byte_makes_a_view_new():
    views = np.zeros((4, 84, 84, 3), np.uint8)
    views[1, -1, -1, -1] = views[3, -1, -1, -1] = 1
    index = ViewIndex()
    numbers, new = index.add(views)
    assert numbers == [0, 1, 0, 1] and len(new) == 2
    assert index.add(views[::-1]) == ([1, 0, 1, 0], [])


@torch.no_grad()
def test_the_cache_gives_what_the_encoder_does_even_when_it_fills_up():
    rng, encoder = np.random.default_rng(0), PaperEncoder((84, 84, 3))
    pool, cache = rng.integers(256, size=(12, 84, 84, 3), dtype=np.uint8), FeatureCache(encoder, 9)
    for _ in range(12):
        views = pool[rng.integers(12, size=4)]
        assert_close(cache(views), encoder(torch.as_tensor(views)))
