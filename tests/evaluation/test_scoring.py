import json
from statistics import fmean, stdev

import numpy as np
import pytest
from PIL import Image

from citynav.agents.weights import CityRecord, seen_fingerprints
from citynav.city.visits import open_visit
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.evaluation import policies
from citynav.evaluation.pictures import picture_sets
from citynav.evaluation.scoring import CityScorer, mean_summary
from citynav.perception.changes import CHANGES

TASK = TaskSettings(goal_radius_m=20)


@pytest.fixture(autouse=True)
def short_episodes(monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 60)


@pytest.fixture(scope="module")
def run(town, small, run_once):
    settings = [*small, "task.goal_radius_m=20"]
    return run_once("barely", None, settings, cities=[str(town.path)], steps=1)


def negative(panorama):
    return 255 - panorama


def scores(command, line):
    status, output, errors = command(f"eval {line} --episodes 2 --json")
    assert status == 0, errors
    return json.loads(output)


def test_a_simulation_shows_the_visits_pictures(village, make_visit):
    visit = open_visit(village, make_visit(village, "negative", paint=negative))
    own, other = (
        Simulation(village, WorldSettings(agents=8), TASK, 0, visit=each).views()
        for each in (None, visit)
    )
    np.testing.assert_allclose(255 - other, own, atol=2)


def test_a_partial_visit_holds_the_episodes_and_is_black_elsewhere(town, make_visit):
    visit = open_visit(town, make_visit(town, "west", kept=town.graph.xy_m[:, 0] < 0))
    sets = picture_sets([visit], [], {town.fingerprint})
    scorecard = CityScorer(town, TASK, 16, 0, [visit]).scorecard(policies.heuristic(town), sets)
    oracle = scorecard.scorer.oracle
    for played in (oracle, scorecard.training.played, scorecard.others[0].played):
        assert visit.covered[played.node[0]].all() and visit.covered[played.goal_node].all()
        np.testing.assert_array_equal(played.goal_node[0], oracle.goal_node[0])
    assert scorecard.summary()["coverage"] == visit.coverage < 1
    now = Simulation(town, WorldSettings(agents=32), TASK, 0, visit=visit)
    far = town.graph.xy_m[now.poses.node, 0] > 40
    assert far.any() and not now.views()[far].any()


def test_the_headline_is_the_mean_of_the_unseen_sets_alone(town, make_visit):
    """The policy is the oracle while it sees colours, and otherwise turns on the spot."""

    def needs_colour(agents, seed):
        best = policies.oracle(town, TASK)(agents, seed)
        return lambda now: best(now) if np.ptp(now.views(), axis=-1).any() else np.ones(agents, int)

    visits = [open_visit(town, town.path), open_visit(town, make_visit(town, "b", paint=negative))]
    sets = picture_sets(visits, ["grey", "blank"], {town.fingerprint})
    summary = CityScorer(town, TASK, 4, 0, visits).scorecard(needs_colour, sets).summary()
    assert (summary["unseen_sets"], summary["oracle_ratio"]) == (3, pytest.approx(1 / 3))
    assert summary["training_pictures"]["oracle_ratio"] == 1
    assert [visit["unseen"] for visit in summary["visits"].values()] == [False, True]
    assert [each["oracle_ratio"] for each in summary["changes"].values()] == [0, 0]
    earned, best = summary["by_episode"].values()
    assert earned == pytest.approx(np.divide(best, 3)) and len(set(best)) > 1
    assert (fmean(earned), stdev(earned), 0) == pytest.approx(
        [summary[name] for name in ("goal_reward", "goal_reward_std", "oracle_ratio_stderr")]
    )


def test_cities_pool_their_standard_errors_and_keep_their_episodes_apart():
    cities = [{"oracle_ratio_stderr": each, "by_episode": {"goal_reward": [1]}} for each in (3, 4)]
    assert mean_summary(cities) == {"oracle_ratio_stderr": 2.5}


def test_a_visit_that_was_trained_on_is_not_unseen(town, make_visit):
    visit, record = open_visit(town, make_visit(town, "again")), CityRecord.of(town, TASK)
    trained = record.model_copy(update={"visits": (visit.source.fingerprint,)})
    for known, unseen in ((record, True), (trained, False)):
        assert picture_sets([visit], [], seen_fingerprints([known]))[0].unseen == unseen


def test_visits_that_share_no_streets_are_refused(town, make_visit):
    east_m = town.graph.xy_m[:, 0]
    halves = [make_visit(town, "west", east_m < -30), make_visit(town, "east", east_m > 30)]
    visits = [open_visit(town, half) for half in halves]
    with pytest.raises(CitynavError, match=r"share 0% .* one at a time"):
        CityScorer(town, TASK, 1, 0, visits)


def test_eval_scores_each_change_beside_plain_evals_numbers(command, run):
    plain, changed = scores(command, run), scores(command, f"{run} --change all --change blank")
    assert changed["training_pictures"] | {"episodes": 2} == plain
    assert list(changed["changes"]) == [*CHANGES, "blank"]
    for name in ("goal_reward", "spl"):
        assert changed[name] == pytest.approx(fmean(changed["changes"][c][name] for c in CHANGES))


@pytest.mark.parametrize("who", ["{run}", "heuristic --city {town}"])
def test_the_animation_shows_what_was_scored(command, run, town, make_visit, who, monkeypatch):
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 4)
    visit = make_visit(town, "green", paint=lambda panorama: panorama * np.uint8([0, 1, 0]))
    who = who.format(run=run, town=town.path)
    status, output, _ = command(f"eval {who} --visit {visit} --episodes 1 --animation a.gif")
    assert status == 0 and "covers 100.0% of the city" in output
    view = np.array(Image.open("a.gif").convert("RGB"))[:, :300]
    assert view[..., 1].mean() > 30 > view[..., 0].mean()


def test_the_training_city_is_flagged_as_a_visit(command, run, town):
    _, output, errors = command(f"eval {run} --visit {town.path} --episodes 1")
    assert "not unseen" in output and "unseen, mean" not in output and "none of these" in errors


def test_each_visit_goes_to_the_city_that_it_covers(command, town, make_city, make_visit, small):
    street = make_city([(10 * i, 0) for i in range(40)])
    settings = "".join(f" --set {each}" for each in small)
    line = f"train --out two --city {town.path} --city {street.path} --steps 1 --in-process"
    assert command(line + settings)[0] == 0
    visits = [str(make_visit(city, f"v{n}")) for n, city in enumerate((town, street))]
    both = scores(command, f"two --visit {visits[0]} --visit {visits[1]}")
    assert [list(city["visits"]) for city in both["cities"].values()] == [visits[:1], visits[1:]]
    assert list(both["visits"]) == visits and both["unseen_sets"] == 2
    assert "left out" in command(f"eval two --visit {visits[0]} --episodes 1")[2]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval {run} --visit {elsewhere}", "covers none of"),
        ("eval {run} --visit nowhere", "nowhere is not a city"),
        ("eval {run} --change fog", "'fog' is not a change"),
        ("eval {board} --change grey", "GridWorld, which has no camera"),
        ("report {board} --change grey", "GridWorld, which has no camera"),
        ("report {run} --visit {elsewhere}", "covers none of"),
    ],
)
def test_refusals_take_one_line(command, run, board_run, make_city, line, cause):
    elsewhere = make_city([(0, 0), (10, 0)]).path
    status, output, errors = command(line.format(run=run, board=board_run, elsewhere=elsewhere))
    assert status != 0 and output == "" and cause in errors and errors.count("\n") == 1
