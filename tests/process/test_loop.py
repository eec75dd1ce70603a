"""The loop in which the pytest process waits."""

import contextlib
import signal
import socket
import time

import pytest

from pytest_xla_isolate._process.loop import Loop, wait

LONG = 30  # a wait that should have been cut short ends in a failure, not in a hang


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        yield ours, theirs


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def side_by_side(*coroutines):
    loop = Loop()
    return loop.run(loop.gather(coroutines))


async def is_woken(**by):
    limit = time.monotonic() + LONG
    await wait(LONG, **by)
    return time.monotonic() < limit


async def later(action):
    await wait(0.01)
    return action()


async def tidy(log, name, clean_up=lambda: wait(0.01)):
    try:
        await wait(LONG)
    except KeyboardInterrupt:
        log.append(f"{name} cancelled")
        await clean_up()
        log.append(f"{name} clean")
        raise


def test_a_wait_lasts_its_time_though_others_wake():
    async def timed(seconds):
        began = time.monotonic()
        await wait(seconds)
        return time.monotonic() - began

    long, short = side_by_side(timed(0.05), timed(0.01))
    assert long >= 0.05
    assert short >= 0.01


def test_a_reader_wakes_once_there_is_something_to_read(pair):
    ours, theirs = pair

    async def read():
        assert await is_woken(readable=[ours.fileno()])
        return ours.recv(1)

    assert side_by_side(read(), later(lambda: theirs.send(b"x"))) == [b"x", 1]


def test_a_reader_wakes_when_the_other_end_closes(pair):
    ours, theirs = pair
    assert side_by_side(is_woken(readable=[ours.fileno()]), later(theirs.close))[0]


def test_a_writer_wakes_once_there_is_room(pair):
    ours, theirs = pair
    with contextlib.suppress(BlockingIOError):
        while True:
            ours.send(bytes(4096))

    async def write():
        assert await is_woken(writable=[ours.fileno()])
        return ours.send(b"x")

    assert side_by_side(write(), later(lambda: theirs.recv(1 << 24)))[0] == 1


def test_room_to_write_wakes_no_reader_of_the_same_descriptor(pair):
    ours, theirs = pair

    async def read():
        await wait(LONG, readable=[ours.fileno()])
        return ours.recv(1)

    writer = is_woken(writable=[ours.fileno()])
    assert side_by_side(read(), writer, later(lambda: theirs.send(b"x"))) == [b"x", True, 1]


def test_a_condition_wakes_once_another_task_makes_it_true():
    box = []

    async def take():
        assert await is_woken(until=lambda: box)
        return box.pop()

    assert side_by_side(take(), later(lambda: box.append("x")))[0] == "x"


def test_gather_keeps_the_order_given():
    async def at_once():
        return "second"

    assert side_by_side(later(lambda: "first"), at_once()) == ["first", "second"]
    assert side_by_side() == []


def test_gather_raises_only_once_all_have_ended():
    async def fail():
        raise KeyError

    log = []
    with pytest.raises(KeyError):
        side_by_side(fail(), later(lambda: log.append("ended")))
    assert log == ["ended"]


def test_a_task_outlasts_one_run_and_keeps_its_error_to_itself():
    loop, box = Loop(), []

    async def fail():
        await wait(LONG, until=lambda: box)
        raise KeyError

    task = loop.start(fail())
    loop.run(later(list))
    assert not task.is_done
    box.append("go")
    assert loop.run(later(lambda: "fine")) == "fine"
    with pytest.raises(KeyError):
        task.result()


def test_cancel_lets_a_task_clean_up_and_starts_none():
    loop, log = Loop(), []
    tasks = [loop.start(tidy(log, "a"))]
    loop.run(later(list))
    tasks.append(loop.start(later(lambda: log.append("started"))))
    loop.cancel()
    assert log == ["a cancelled", "a clean"]
    assert [type(task.error) for task in tasks] == [KeyboardInterrupt] * 2
    assert loop.run(later(lambda: "usable")) == "usable"


@pytest.mark.parametrize("where", ["in the awaited task", "in another", "in the loop"])
def test_ctrl_c_cancels_every_task(ctrl_c, where):
    loop, log, once = Loop(), [], [ctrl_c]
    loop.start(tidy(log, "a"))
    if where == "in the awaited task":
        main = later(ctrl_c)
    elif where == "in another":
        loop.start(later(ctrl_c))
        main = is_woken()
    else:
        main = is_woken(until=lambda: once and once.pop()())
    with pytest.raises(KeyboardInterrupt):
        loop.run(main)
    assert log == ["a cancelled", "a clean"]


@pytest.mark.parametrize("where", ["in a task", "in the loop"])
def test_a_second_ctrl_c_cuts_the_cleaning_short(ctrl_c, where):
    loop, log, once = Loop(), [], [ctrl_c]
    again = {
        "in a task": lambda: later(ctrl_c),
        "in the loop": lambda: wait(LONG, until=lambda: once and once.pop()()),
    }
    loop.start(tidy(log, "a", lambda: wait(LONG)))
    loop.start(tidy(log, "b", again[where]))
    with pytest.raises(KeyboardInterrupt):
        loop.run(later(ctrl_c))
    assert log == ["a cancelled", "b cancelled"]
