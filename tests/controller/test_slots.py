"""Two slots at once, with no pytest above them: no state of one reaches the other."""

import subprocess
import sys

from tests.harness import PATIENCE

PROGRAM = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pytest_xla_isolate._controller.allocator import Allocator
from pytest_xla_isolate._controller.context import Context, Directories
from pytest_xla_isolate._controller.local import Launcher
from pytest_xla_isolate._controller.remote import Peers
from pytest_xla_isolate._controller.slot import Slot
from pytest_xla_isolate._devices import discovery, hosts
from pytest_xla_isolate._fork_safety import ForkSafety
from pytest_xla_isolate._model import events as e
from pytest_xla_isolate._model.job import Command, Job
from pytest_xla_isolate._model.settings import Options, Settings
from pytest_xla_isolate._process import wire

def work(connection, traces):
    channel = wire.Channel(connection, Command)
    commands = iter(channel)
    placement, (_, name, *_) = next(commands), next(commands).test
    Path("chip-" + placement.changes["TPU_VISIBLE_CHIPS"]).touch()
    while len(list(Path().glob("chip-*"))) < 2:
        time.sleep(0.01)
    Path(traces.stdout).write_text(name)
    for when in ("setup", "call", "teardown"):
        for event in (e.Phase(when), e.Entered(), e.Report(when, "passed")):
            channel.send(event)
    channel.send(e.Finished())
    return 3 if name == "bad" else 0

discovery.settle(hosts.simulate("v4-8"))
options, safety = Options(lock_dir="locks"), ForkSafety()
context = Context(options, Directories(lambda: None), safety, lambda _: work, None, print, print)
jobs = [Job(name, (0, name, (name,), None), Settings(devices=1)) for name in ("good", "bad")]
allocator = Allocator(options, safety, print)
launchers = [Launcher(context) for _ in jobs]
for launcher in launchers:
    launcher.plan(jobs)
slots = [Slot(context, allocator, launcher) for launcher in launchers]
os.umask = None
with ThreadPoolExecutor(2) as pool:
    for attempt in pool.map(lambda slot, job: slot.run(job, None, Peers()), slots, jobs):
        print(attempt.job.nodeid, attempt.outcome.verdict.value, attempt.evidence[0].stdout)
for each in (*slots, context.directories):
    each.close()
"""


def test_two_slots_run_side_by_side(suite):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=suite.path,
        env=suite.env,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.stdout.splitlines() == ["good passed good", "bad failed bad"], done.stderr
