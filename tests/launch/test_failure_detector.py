"""The failure detector, on heartbeats that are made up."""

import re

from hetps._launch.failure_detector import FailureDetector, Heartbeat


def after(seconds, beats):
    detector = FailureDetector(0, 3, "rank {}".format, timeout=20, stall_timeout=100)
    warnings = []
    for second in range(1, seconds + 1):
        detector.let_pass(1)
        for rank, beat in beats(second).items():
            detector.hear(rank, beat)
        warnings += filter(None, [detector.warning()])
    return detector.verdict(), warnings


def test_a_long_evaluation_is_warned_of_ever_more_seldom_until_the_stall_timeout():
    def beats(second):
        return {
            0: Heartbeat("evaluating"),
            1: Heartbeat("waiting", second),
            2: Heartbeat("waiting", second),
        }

    verdict, warnings = after(101, beats)
    assert verdict is None
    assert [int(re.search(r"(\d+) s", each)[1]) for each in warnings] == [10, 20, 40, 80]
    assert "rank 0 is evaluating" in after(102, beats)[0]


def test_a_worker_that_is_done_may_wait_for_ever_while_another_trains():
    def beats(second):
        return {
            0: Heartbeat("waiting", second),
            1: Heartbeat(f"minibatch {second}"),
            2: Heartbeat("waiting", 1),
        }

    assert after(200, beats) == (None, [])


def test_a_job_that_was_suspended_as_a_whole_is_not_taken_for_dead():
    detector = FailureDetector(0, 3, str, timeout=20, stall_timeout=100)
    detector.let_pass(3600)
    assert detector.verdict() is None
    assert "rank 2 gave no sign" in after(16, lambda second: {1: Heartbeat("waiting", second)})[0]
