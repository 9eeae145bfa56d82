import numpy as np

from citynav.city.corridors import Corridors
from citynav.city.geodesy import direction
from citynav.city.projection import Projector
from citynav.city.render.renderer import Renderer
from citynav.city.view_synthesis import ViewSynthesiser


def test_views_between_nodes_are_nearer_the_truth_than_the_nodes_own(town):
    rng, count = np.random.default_rng(0), 40
    node = rng.choice(len(town.graph), count)
    along_deg = town.graph.heading_deg[node]
    xy_m = town.graph.xy_m[node] + rng.choice([-3, 3], (count, 1)) * direction(along_deg + 90)
    renderer = Renderer(town.scene())
    panoramas = np.stack([renderer.panorama(here_m, 0) for here_m in xy_m])
    true = Projector(panoramas, np.zeros(count)).views(np.arange(count), along_deg).astype(int)
    synthesiser = ViewSynthesiser(town, Corridors(town.graph, np.arange(len(town.graph))))
    made = np.stack([synthesiser.faded(*pose, 9.0) for pose in zip(xy_m, along_deg, strict=True)])
    assert np.abs(true - made).mean() < 0.7 * np.abs(true - town.views(node, along_deg)).mean()
