"""The pacer and the ranks' meetings, on a simulated clock."""

import random
from itertools import pairwise

import pytest

from optstate._saves.pacing import Meetings, Pacer


def simulate(overhead, iteration, pause, writing, slowdown, seconds, jitter=0.0):
    """Returns when each save began, and the loop's extra time. An iteration loses `slowdown` of the writing in it."""
    pacer, noise = Pacer(overhead), random.Random(0)
    now, written_at, lost, saves = 0.0, 0.0, 0.0, []
    while now < seconds:
        length = iteration * (1 + noise.uniform(-jitter, jitter))
        delay = slowdown * min(max(written_at - now, 0), length / (1 - slowdown))
        now, lost = now + length + delay, lost + delay
        if pacer.end_iteration(now, written_at if written_at <= now else None):
            assert written_at <= now
            saves.append(now)
            pacer.paused(now, now + pause)
            now, lost, written_at = now + pause, lost + pause, now + pause + writing
    return saves, lost / now


@pytest.mark.parametrize("overhead", [0.02, 0.1])
@pytest.mark.parametrize(
    ("iteration", "pause", "writing", "slowdown"),
    [(0.001, 0.002, 0.005, 0.5), (0.1, 0.03, 0.2, 0.3), (0.3, 0.1, 2.0, 0.9), (0.05, 0.2, 1.0, 0.0)],
)
def test_saves_take_most_of_their_share_and_no_more(overhead, iteration, pause, writing, slowdown):
    saves, share = simulate(overhead, iteration, pause, writing, slowdown, 3000 * writing, jitter=0.05)
    assert saves[0] < 1.1 * iteration
    assert 0.5 * overhead < share < overhead


def test_a_slow_upload_that_costs_the_loop_nothing_is_followed_by_the_next_at_once():
    saves, _ = simulate(0.02, iteration=0.5, pause=0.05, writing=60, slowdown=0, seconds=3000)
    assert max(later - earlier for earlier, later in pairwise(saves[1:])) < 62


def test_ten_minutes_never_pass_without_a_save():
    saves, _ = simulate(0.02, iteration=2, pause=60, writing=100, slowdown=0.5, seconds=7200)
    assert len(saves) == 12
    assert max(later - earlier for earlier, later in pairwise(saves)) <= 602


@pytest.mark.parametrize(("iteration", "longest_gap", "most"), [(0.001, 0.07, 170), (0.03, 0.2, 60), (2, 2, 5)])
def test_ranks_meet_several_times_a_second_but_seldom_in_a_fast_loop(iteration, longest_gap, most):
    meetings, times = Meetings(), []
    for now in (iteration * count for count in range(round(10 / iteration))):
        if meetings.is_now():
            meetings.adjourn(now, meetings.propose(now))
            times.append(now)
    assert max(later - earlier for earlier, later in pairwise(times)) <= longest_gap + 1e-9
    assert len(times) <= most
