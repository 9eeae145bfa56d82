import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("rclpy")

from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import MultiArrayDimension

from citynav.envs.world import Poses
from citynav.errors import CitynavError
from citynav.ros.interfaces import topics
from citynav.ros.steps import StepJoin


@given(st.integers(0, 2**31 - 1), st.integers(1, 5))
def test_values_and_their_step_survive_the_wire(step, agents):
    rng = np.random.default_rng(step)
    samples = {
        topics.OBSERVATION: rng.integers(0, 256, (agents, 84, 84, 3), np.uint8),
        topics.POSE: rng.normal(size=(6, agents)).T,
        topics.GOAL: rng.random((agents, 9), np.float32),
        topics.ACTION: rng.integers(0, 5, agents),
        topics.WEIGHTS: rng.integers(0, 256, 99, np.uint8),
    }
    states = rng.integers(-6, 10, (agents, 25), np.int16)
    for topic, values in [*samples.items(), (topics.OBSERVATION, states)]:
        wire = serialize_message(topic.message(step, values))
        read_step, read_values = topic.read(deserialize_message(wire, topic.kind))
        assert read_step == step
        np.testing.assert_array_equal(read_values, values)


def test_poses_are_east_north_and_yaw(make_graph):
    xy_m = make_graph([(0, 0), (20, 60)]).xy_m[[1]]
    poses = Poses(np.array([1]), np.array([30.0]), np.array([True]), np.array([False]), xy_m)
    rows = topics.pose_rows(poses)
    np.testing.assert_allclose(rows, [[10, 30, np.radians(60), 1, 1, 0]], atol=1e-6)
    *fields, xy_m = topics.read_poses(rows)
    np.testing.assert_allclose(fields, poses[:4])
    np.testing.assert_allclose(xy_m, [[10, 30]], atol=1e-6)


def test_malformed_messages_are_named():
    short = topics.GOAL.message(0, np.zeros((2, 3)))
    short.data.pop()
    for topic, message in [
        (topics.GOAL, short),
        (topics.GOAL, topics.GOAL.kind()),
        (topics.OBSERVATION, topics.OBSERVATION.kind(encoding="mono8")),
    ]:
        with pytest.raises(CitynavError, match=f"topic {topic.name} is malformed"):
            topic.read(message)


ARRAYS = [t for t in vars(topics).values() if isinstance(t, topics.Topic) and t.labels]


@settings(max_examples=300)
@given(
    st.sampled_from(ARRAYS),
    st.text() | st.from_regex(r"step \d+", fullmatch=True) | st.just("step 7"),
    st.lists(st.integers(0, 7), max_size=3),
    st.integers(-1, 1),
)
def test_any_array_is_read_as_it_says_or_refused(topic, label, shape, surplus):
    message = topic.kind(data=[0] * (math.prod(shape) + surplus))
    message.layout.dim = [MultiArrayDimension(label=label)]
    message.layout.dim += [MultiArrayDimension(size=size) for size in shape]
    try:
        step, values = topic.read(message)
    except CitynavError as error:
        assert f"topic {topic.name} is malformed" in str(error)
    else:
        assert step == int(label.removeprefix("step ")) < 2**31
        assert list(values.shape) == shape and values.size == len(message.data) > 0
        assert values.ndim == len(topic.labels)


@given(
    st.sampled_from(["rgb8", "16SC1", "mono8"]),
    st.sampled_from([0, 1, 83, 84, 168]),
    st.sampled_from([0, 9, 84]),
    st.integers(1, 3),
)
def test_any_image_is_read_whole_or_refused(encoding, height, width, pixel_bytes):
    data = bytes(height * width * pixel_bytes)
    message = topics.OBSERVATION.kind(encoding=encoding, height=height, width=width, data=data)
    try:
        _, views = topics.OBSERVATION.read(message)
    except CitynavError as error:
        assert "topic observation is malformed" in str(error)
    else:
        assert len(views) and views.nbytes == len(data)
        assert views.shape[1:] == {"rgb8": (84, 84, 3), "16SC1": (width,)}[encoding]


def test_messages_past_the_limits_are_refused():
    with pytest.raises(CitynavError, match="1,025 agents, and 1 to 1,024 are allowed"):
        topics.ACTION.read(topics.ACTION.message(0, np.zeros(1025)))
    with pytest.raises(CitynavError, match="over the 64 MB allowed"):
        topics.DECISION.read(topics.DECISION.message(0, np.zeros(64_000_001, np.uint8)))


@given(st.permutations("aaabbbccc"))
def test_a_join_pairs_steps_however_topics_interleave(order):
    join, popped = StepJoin("abc"), []
    for position, topic in enumerate(order):
        step = order[:position].count(topic)
        join.add(topic, step, step)
        if join.ready:
            popped.append(join.pop())
    assert popped == [dict.fromkeys("abc", step) for step in range(3)]


@pytest.mark.parametrize("step", [0, 2])
def test_a_repeat_or_a_gap_is_an_error(step):
    join = StepJoin(["pose", "goal"])
    join.add("pose", 0, None)
    with pytest.raises(CitynavError, match=f"pose brought step {step}, but step 1 was due"):
        join.add("pose", step, None)
