"""Leases, contended for by real processes."""

import fcntl
import json
import multiprocessing
import os
import random
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from pytest_xla_isolate._devices import leases, topology
from pytest_xla_isolate._model import hosts
from tests.harness import PATIENCE, until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
V4 = hosts.simulate("v4-8")
NOBODY = 65534


def acquire(root, devices=None, test="a test", timeout=PATIENCE, host=V4, notify=print):
    plan = topology.plan_isolated(host, devices, False)
    return leases.acquire(str(root), host, plan, test, leases.Wait(timeout, notify))


def directory(root, kind="simulated-v4-8"):
    path = root / "v1" / kind
    path.mkdir(parents=True, exist_ok=True)
    return path


def await_tickets(root, count):
    until(lambda: len(list(directory(root).glob("wait-*"))) == count, f"{count} waiters")


def with_nodes(root):
    """A TPU host whose device nodes are plain files."""
    chips = [chip._replace(nodes=(str(root.resolve() / f"node{chip[0]}"),)) for chip in V4.usable]
    return V4._replace(kind="TPU", simulated=False, usable=tuple(chips))


def finish(process):
    process.join(PATIENCE)
    assert process.exitcode == 0


@pytest.fixture
def start():
    processes = []

    def start(function, *args):
        processes.append(FORK.Process(target=function, args=args))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def holder(start, tmp_path):
    """Starts a process that holds a lease until it is killed."""

    def hold(devices, held):
        acquire(tmp_path, devices, "the holder")
        held.set()
        signal.pause()

    def holder(devices=None):
        held = FORK.Event()
        process = start(hold, devices, held)
        assert held.wait(PATIENCE)
        return process

    return holder


def test_no_chip_has_two_holders_whoever_is_killed(tmp_path, start):
    log = tmp_path / "log"
    log.touch()

    def work(seed):
        rng = random.Random(seed)
        with log.open("ab", buffering=0) as file:
            while True:
                lease = acquire(tmp_path, rng.choice([1, 1, 1, 2, None]))
                chips = " ".join(str(chip.number) for chip in lease.chips)
                file.write(f"take {seed} {chips}\n".encode())
                time.sleep(rng.random() / 100)
                file.write(f"leave {seed} {chips}\n".encode())
                if rng.random() < 0.05:
                    os.kill(os.getpid(), signal.SIGKILL)
                lease.release()

    def events():
        return [line.split() for line in log.read_text().split("\n")[:-1]]

    def replace_the_dead():
        for index, worker in enumerate(workers):
            if not worker.is_alive():
                assert worker.exitcode == -signal.SIGKILL
                workers[index] = start(work, next(seeds))
        return len(events())

    rng, seeds = random.Random(0), iter(range(10**6))
    workers = [start(work, next(seeds)) for _ in range(6)]
    for goal in range(100, 401, 100):
        until(lambda goal=goal: replace_the_dead() >= goal, "more leases")
        rng.choice(workers).kill()  # wherever it is: waiting, taking or holding
    for worker in workers:
        worker.kill()
        worker.join()

    assert next(seeds) > len(workers), "no worker died"
    assert any(event == "leave" and chips for event, _, *chips in events())
    # A holder that lived to leave a chip must be the last one to have taken it.
    owner = {}
    for event, seed, *chips in events():
        if event == "take":
            owner |= dict.fromkeys(chips, seed)
        else:
            assert {owner[chip] for chip in chips} == {seed}
    acquire(tmp_path).release()


def test_small_leases_run_side_by_side_and_a_kill_frees_the_chip(tmp_path, holder):
    holders = [holder(1) for _ in range(4)]
    with pytest.raises(leases.LeaseError, match=rf"pid {holders[2].pid} for \d+ s \(the holder\)"):
        acquire(tmp_path, 1, timeout=0)
    holders[2].kill()
    lease = acquire(tmp_path, 1)
    lease.release()
    assert [chip.number for chip in lease.chips] == [2]


def test_a_simulated_host_does_not_block_a_tpu(tmp_path, holder):
    holder()
    acquire(tmp_path, host=V4._replace(kind="TPU", simulated=False), timeout=0).release()


def test_small_leases_do_not_overtake_a_whole_host_waiter(tmp_path, start, holder, monkeypatch):
    monkeypatch.setattr("pytest_xla_isolate._devices.lock_files._STALLED", PATIENCE)
    order = FORK.SimpleQueue()

    def take(devices):
        lease = acquire(tmp_path, devices)
        order.put(devices)
        lease.release()

    first, waiters = holder(1), []
    for devices in (4, 1, 1):
        waiters.append(start(take, devices))
        await_tickets(tmp_path, len(waiters))
    first.kill()
    for waiter in waiters:
        finish(waiter)
    assert [order.get() for _ in waiters] == [4, 1, 1]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["suspended", "killed"])
def test_a_waiter_that_stopped_holds_up_nobody(tmp_path, start, holder, monkeypatch, number):
    monkeypatch.setattr(leases, "_FIRST_NOTICE", 0)
    first = holder(1)
    waiter = start(lambda: acquire(tmp_path, notify=lambda _: os.kill(os.getpid(), number)))
    await_tickets(tmp_path, 1)
    acquire(tmp_path, 1).release()
    if number == signal.SIGSTOP:
        first.kill()
        until(lambda: os.kill(waiter.pid, signal.SIGCONT) or not waiter.is_alive(), "its turn")
        finish(waiter)
    else:
        waiter.join(PATIENCE)
        assert waiter.exitcode == -signal.SIGKILL


@pytest.fixture
def public():
    """A directory that any user can enter."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def leave_root():
    if os.getuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become a second user")
def test_a_second_user_under_a_strict_umask(public, start):
    root = public / "new/parents/locks"

    def second_user():
        leave_root()
        with pytest.raises(leases.LeaseError, match="first user"):
            acquire(root, timeout=0)
        acquire(root, 2, "second user").release()

    previous = os.umask(0o077)
    try:
        acquire(root).release()
        lease = acquire(root, 1, "first user")
        finish(start(second_user))
        lease.release()
    finally:
        assert os.umask(previous) == 0o077
    assert json.loads((directory(root) / "chip-2.lock").read_text())["test"] == "second user"


def test_new_parents_of_the_directory_are_not_writable_by_all(tmp_path):
    acquire(tmp_path / "a/b/locks").release()
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("a", "a/b", "a/b/locks")]
    assert [mode & 0o777 for mode in modes] == [0o755, 0o755, 0o777]


def test_an_unwritable_directory(public, start):
    def attempt():
        leave_root()
        with pytest.raises(leases.LeaseError, match=r"(?s)Permission denied.*--xla-lock-dir"):
            acquire(public)

    public.chmod(0o555)
    finish(start(attempt))


@pytest.mark.parametrize("name", ["", "simulated-v4-8", "simulated-v4-8/chip-0.lock"])
@pytest.mark.parametrize("target", [".", "precious", "missing"])
def test_a_planted_symlink_is_not_followed(tmp_path, name, target):
    elsewhere, link = tmp_path / "elsewhere", tmp_path / "v1" / name
    elsewhere.mkdir()
    (elsewhere / "precious").write_text("precious")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(elsewhere / target)
    with pytest.raises(leases.LeaseError, match="cannot be used"):
        acquire(tmp_path)
    assert [path.read_text() for path in elsewhere.iterdir()] == ["precious"]


def test_a_planted_hard_link_is_locked_but_not_written(tmp_path, holder):
    precious = tmp_path / "precious"
    precious.write_text("precious")
    os.link(precious, directory(tmp_path) / "chip-0.lock")
    holder(1)
    with precious.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert precious.read_text() == "precious"


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir])
def test_a_planted_special_file_is_named(tmp_path, plant):
    plant(directory(tmp_path) / "alone.lock")
    with pytest.raises(leases.LeaseError, match=r"alone\.lock"):
        acquire(tmp_path)


DAMAGED = {
    "empty": b"",
    "binary": b"\xff\0\xfe",
    "nested": b"[" * 2000,
    "list": b"[]",
    "types": b'{"pid": 1, "test": [1], "since": 0, "released": false}',
    "nan": b'{"pid": 1, "test": "", "since": NaN, "released": false}',
    "infinite": b'{"pid": 1, "test": "", "since": 1e999, "released": false}',
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_record_costs_only_the_name(tmp_path, damage):
    host = with_nodes(tmp_path)
    lease = acquire(tmp_path, host=host)

    def spoil():
        for path in directory(tmp_path, "tpu").glob("*.lock"):
            path.write_bytes(DAMAGED[damage])

    spoil()
    with pytest.raises(leases.LeaseError, match="left no name"):
        acquire(tmp_path, host=host, timeout=0)
    lease.release()
    spoil()
    acquire(tmp_path, host=host, timeout=0).release()


def test_only_a_leases_own_chips_need_to_settle(tmp_path):
    acquire(tmp_path, 1).release()
    with (directory(tmp_path) / "chip-0.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lease = acquire(tmp_path, 1)
    lease.release()
    assert lease.rested == float("inf")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_holder_without_our_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_FIRST_NOTICE", 0)
    host = with_nodes(tmp_path)
    with (tmp_path / "node3").open("w") as node:
        cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=node)
    with cat:
        cat.stdin.write(b"\n")
        cat.stdin.flush()
        cat.stdout.readline()
        with pytest.raises(leases.LeaseError, match=rf"pid {cat.pid} \(cat\), without our lock"):
            acquire(tmp_path, host=host, timeout=0)
        acquire(tmp_path, host=host, notify=lambda _: cat.stdin.close()).release()
        assert cat.stdin.closed


def test_a_try_that_our_own_test_spoilt_just_before_it_left_does_not_count():
    ours = ["a lease"]
    wait = leases.Wait(0, print, behind_our_own=lambda: bool(ours))
    ours.clear()
    assert [*wait.pause(0, list)] == [0]
    with pytest.raises(leases.LeaseError, match="not free within 0 s"):
        next(leases.Wait(0, print, behind_our_own=lambda: bool(ours)).pause(0, list))
