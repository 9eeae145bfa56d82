from hypothesis import given
from hypothesis import strategies as st

from citynav.robot.safety import StopLatch


def hear(latch, sent_ns, is_stop):
    (latch.stop if is_stop else latch.release)(sent_ns)
    return StopLatch.model_validate_json(latch.model_dump_json())  # as across a restart


@given(st.lists(st.booleans(), min_size=1, max_size=6), st.data())
def test_a_last_stop_holds_in_any_order_and_a_repeat_changes_nothing(presses, data):
    sent, latch = list(enumerate(presses, 1)), StopLatch()
    arrived = data.draw(st.permutations(sent))
    for message in arrived:
        latch = hear(latch, *message)
    if presses[-1] or arrived == sent:
        assert (latch.stop_id is not None) == presses[-1]
    before = latch.model_copy()
    for message in data.draw(st.permutations(sent)):
        assert hear(latch, *message) == before


def test_a_stop_from_a_slow_clock_holds_against_an_old_release():
    latch = StopLatch()
    for message in [(9, False), (2, True), (9, False)]:
        latch = hear(latch, *message)
    assert latch.stop_id == 2


def test_a_release_that_names_an_earlier_stop_is_void():
    latch = hear(hear(StopLatch(), 1, True), 2, True)
    latch.release_stop("1")
    assert latch.stop_id == 2
    latch.release_stop("2")
    assert latch.stop_id is None
