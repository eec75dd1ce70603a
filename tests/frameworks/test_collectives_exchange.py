"""How ranks meet, below torch: threads stand in for processes, except where one must die."""

import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_xla_isolate._collectives.exchange import Link
from pytest_xla_isolate._collectives.matching import Call, CollectiveMatcher, Departure
from pytest_xla_isolate._errors import CollectiveError, RankLeft

pytestmark = pytest.mark.timeout(120)


def call(rank, *members):
    return Call(rank, members, "what", "where")


@pytest.mark.parametrize("seed", range(20))
def test_no_program_leaves_a_rank_waiting(seed):
    draw, matched = random.Random(seed), 0
    for _ in range(50):
        matcher, free, waiting = CollectiveMatcher(), {0, 1, 2, 3}, {}
        while free:
            rank = draw.choice(sorted(free))
            free.remove(rank)
            event = Departure(rank, "left")
            if draw.random() < 0.9:
                members = {rank, *draw.sample(range(4), draw.randint(1, 4))}
                event = waiting[rank] = call(rank, *sorted(members))
            for settled, outcome in matcher.apply(event).items():
                members = waiting.pop(settled).members
                free.add(settled)
                if not isinstance(outcome, CollectiveError):
                    assert outcome == [call(member, *members) for member in members]
                    matched += len(members) > 1
        assert not waiting
    assert matched


def test_waiting_for_a_rank_that_is_busy_in_another_group_is_no_deadlock():
    matcher = CollectiveMatcher()
    assert not matcher.apply(call(0, 0, 1))
    assert not matcher.apply(call(1, 1, 2))
    assert set(matcher.apply(call(2, 1, 2))) == {1, 2}
    assert set(matcher.apply(call(1, 0, 1))) == {0, 1}


def test_ranks_out_of_step_get_the_right_bytes_and_leave_no_files(tmp_path):
    def run(rank):
        link, draw = Link(str(tmp_path), rank, 4), random.Random(0)
        for test in range(10):
            for step in range(30):
                group, length = draw.sample(range(4), draw.randint(1, 4)), draw.randrange(3000)
                data = {member: b"%d %d %d" % (member, test, step) * length for member in group}
                if rank in group:
                    assert link.exchange(group, "swap", data[rank]) == data
            link.end_test()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))
    assert not list(tmp_path.glob("test-*"))


def test_a_rank_that_is_a_test_ahead_has_left_this_one_only(tmp_path):
    slow, quick = (Link(str(tmp_path), rank, 2) for rank in range(2))
    quick.end_test()
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(quick.exchange, [0, 1], "swap", b"quick")
        with pytest.raises(RankLeft, match="rank 1 finished its test"):
            slow.exchange([0, 1], "swap", b"stale")
        slow.end_test()
        assert slow.exchange([0, 1], "swap", b"slow") == ahead.result() == {0: b"slow", 1: b"quick"}


def test_a_dead_rank_is_noticed_and_torch_is_not_needed(tmp_path):
    code = (
        "import sys; from pytest_xla_isolate._collectives.exchange import Link\n"
        "Link(sys.argv[1], 1, 2); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    with pytest.raises(RankLeft, match="rank 1 died"):
        Link(str(tmp_path), 0, 2).exchange([0, 1], "swap", b"")


def test_an_interrupted_call_is_withdrawn(tmp_path):
    def interrupt(*_):
        raise TimeoutError

    first, second = (Link(str(tmp_path), rank, 2) for rank in range(2))
    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGUSR1))
    try:
        timer.start()
        with pytest.raises(TimeoutError):
            first.exchange([0, 1], "swap", b"")
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(RankLeft, match="rank 0 was interrupted"):
        second.exchange([0, 1], "swap", b"")


def test_a_deserted_call_of_many_tensors_stays_readable():
    matcher = CollectiveMatcher()
    matcher.apply(Call(0, (0, 1), f"all_reduce({'float32[8], ' * 500})", "train.py:7"))
    [error] = matcher.apply(Departure(1, "died")).values()
    assert str(error).endswith("float32[8], ...)\n  at train.py:7")
    assert len(str(error)) < 200
