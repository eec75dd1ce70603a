"""A seeded soak: python -m tests.soak --tests 5000 --seed 1

Each round generates a suite whose right verdicts are known, runs a real pytest on it, and audits
the verdicts and what is left behind. The seed fixes the suites, but not the timing of a run.
"""

import argparse
import fcntl
import itertools
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .harness import Suite, until

PHASES = ("setup", "call", "teardown", "exit")
BEFORE_EXIT = PHASES[:-1]
VIOLATIONS = (
    "false pass",
    "wrong verdict",
    "wrong cause",
    "lost verdict",
    "doubled verdict",
    "wrong exit code",
    "hung run",
    "broken run",
    "leftover process",
    "held lock",
    "temporary file",
)


class Fault(NamedTuple):
    kind: str
    code: str
    says: str = ""  # a pattern for the report
    weight: float = 1
    phases: tuple = PHASES
    outcome: str = "failed"


FATAL = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT XCPU XFSZ VTALRM "
    "PROF IO PWR SYS"
)
NONE = Fault("none", "pass", weight=60, phases=("call",), outcome="passed")
FAULTS = (
    NONE,
    Fault("assertion", "assert 1 == 2", "1 == 2", 4, ("call",)),
    *(Fault("signal", f"die(signal.SIG{name})", f"SIG{name}") for name in FATAL.split()),
    Fault("signal", "segfault()", "SIGSEGV", 2),
    Fault("signal", "os.abort()", "SIGABRT", 2),
    Fault("exit", "os._exit(0)", "exit code 0", 4, BEFORE_EXIT),
    Fault("exit", "os._exit(3)", "exit code 3", 2),
    Fault("exit", "ctypes.CDLL(None).exit(0)", "exit code 0", 2, BEFORE_EXIT),
    Fault("exit", "os.execvp('true', ['true'])", "exit code 0", 1, BEFORE_EXIT),
    Fault("descriptors", "os.closerange(3, 4096)", "", 3, BEFORE_EXIT),
    Fault("descriptors", "flood()", "", 3, BEFORE_EXIT),
    Fault("descriptors", "os.write(2, b'x' * 200_000)", outcome="passed"),
    Fault("leftover", "leave(detached=False)", outcome="passed"),
    Fault("leftover", "leave(detached=True)", outcome="passed"),
    Fault("leftover", "leave(detached=True); segfault()", "SIGSEGV"),
    Fault("hang", "hang()", "timed out", 0.15),
    Fault("hang", "hang_in_c()", "timed out", 0.1),
    Fault("stop", "os.kill(os.getpid(), signal.SIGSTOP)", "timed out", 0.15),
    Fault("template killed", "kill(os.getppid())", "template", 0.6),
)
KILL_WORKER = Fault("worker killed", "kill(int(os.environ['WORKER']))", "crashed", 0.6)
KILL_PYTEST = Fault("pytest killed", "leave(detached=True); note('doomed'); hang()")

CONFTEST = """\
import os

def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.environ.setdefault("WORKER", str(os.getpid()))
"""
SUPPORT = """
    def die(number):
        if number != signal.SIGKILL: signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        hang()
    def kill(pid):
        leave(detached=True)
        os.kill(pid, signal.SIGKILL)
        hang()
    def leave(detached):
        os.posix_spawnp("sleep", ["sleep", "999"], os.environ, setsid=detached)
    def flood():
        for name in os.listdir("/proc/self/fd"):
            if Path("/proc/self/fd", name).is_socket(): os.write(int(name), b"?" * 5000)
    @pytest.fixture
    def inject(request):
        phase, rank, fault = PLAN[request.node.name]
        def at(now):
            if now == phase and rank in (None, os.environ.get("RANK")): fault()
        at("setup")
        if phase == "exit": atexit.register(at, "exit")
        yield at
        at("teardown")
    PLAN = {}
"""


class Mode(NamedTuple):
    marker: str
    size: int  # tests in a round
    options: tuple = ()
    ranks: int = 1


MODES = {
    "fork": Mode("xla_isolated(", 200),
    "ranks": Mode("xla_spawn(2, ", 100, ranks=2),
    "reused": Mode("xla_isolated(scope='module', ", 150),
    "xdist": Mode("xla_isolated(", 150, ("-p", "xdist", "-n2", "--max-worker-restart=999")),
    "fresh": Mode("xla_isolated(", 6, ("--xla-start=fresh",)),
}


class Planned(NamedTuple):
    fault: Fault
    phase: str
    rank: str | None = None  # the only one that meets the fault
    alone: bool = False  # shares no process, whatever the mode


def plan(rng, mode, size, doomed):
    """The tests of one round, by name. In a doomed round, one waits for pytest to be killed."""
    faults = FAULTS + (KILL_WORKER,) * (mode == "xdist")
    chosen = rng.choices(faults, [fault.weight for fault in faults], k=size)
    if doomed:
        chosen[rng.randrange(size // 2, size)] = KILL_PYTEST
    tests = []
    for fault in chosen:
        # A shared process's exit is its last test's, so the next test must not share it.
        alone = mode == "reused" and bool(tests) and tests[-1].phase == "exit"
        rank = str(rng.randrange(2)) if mode == "ranks" else None
        tests.append(Planned(fault, rng.choice(fault.phases), rank, alone))
    return {f"test_{index}": test for index, test in enumerate(tests)}


def source(name, test, mode):
    marker = "xla_isolated(" if test.alone else MODES[mode].marker
    deadline = "timeout=1" if test.fault.says == "timed out" else ""
    return (
        f"def fault(): {test.fault.code}\n"
        f"PLAN[{name!r}] = {test.phase!r}, {test.rank!r}, fault\n"
        f"@{marker}{deadline})\n"
        f"def {name}(inject): inject('call'); note('ran', {name!r})\n"
    )


def shown(output):
    """The verdicts in the output of -v, which unlike junit XML survives a killed pytest."""
    words = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
    serial = re.findall(rf"^test_it\.py::(test_\d+) ({words})", output, re.MULTILINE)
    workers = re.findall(rf"\] ({words}) test_it\.py::(test_\d+)", output)
    return [(name, word.lower()) for name, word in serial + [pair[::-1] for pair in workers]]


def audit_verdicts(tests, verdicts, ran, ranks=1, complete=True):
    """Yield each violation. ``ran`` has a test's name for each body that reached its end."""
    counts, ran = Counter(name for name, _ in verdicts), Counter(ran)
    for name, test in tests.items():
        if counts[name] > 1 or ran[name] > ranks:
            yield "doubled verdict", f"{name}: {counts[name]} verdicts, {ran[name]} bodies: {test}"
        if complete and not counts[name]:
            yield "lost verdict", f"{name}: {test}"
    for name, outcome in verdicts:
        test = tests[name]
        if outcome == "passed" and (test.fault.outcome != "passed" or ran[name] < ranks):
            yield "false pass", f"{name}: {test}"
        elif outcome != test.fault.outcome and (outcome, test.fault) != ("error", KILL_WORKER):
            yield "wrong verdict", f"{name} {outcome}: {test}"


def remains(suite):
    for process in suite.processes():
        yield "leftover process", str(process)
    for path in suite.tmp.iterdir():
        yield "temporary file", path.name
    for path in suite.path.glob("locks/*/*/*.lock"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield "held lock", path.name


def audit_remains(suite, patience=15):
    """Waits for locks too: a dying process loses its environment before it closes its files."""
    limit = time.monotonic() + patience
    while (left := list(remains(suite))) and time.monotonic() < limit:
        time.sleep(0.02)
    return left


def play(suite, mode, tests, kill, counts):
    """Run one round, and yield each violation. ``kill`` is a signal for pytest, or None."""
    (suite.path / "conftest.py").write_text(CONFTEST)
    suite.write(SUPPORT, *(source(name, test, mode) for name, test in tests.items()))
    # pytest keeps its own base directory on purpose, so that one is not a leftover.
    run = suite.start("-v", "--tb=short", f"--basetemp={suite.path / 'base'}", *MODES[mode].options)

    def over():
        return run.process.poll() is not None

    try:
        if kill:
            until(lambda: over() or suite.notes("doomed"), "the doomed test")
            run.process.send_signal(kill)
        until(over, "pytest")
    except AssertionError as error:
        yield "hung run", str(error)
        run.process.kill()
        run.process.wait()
        return
    yield from audit_remains(suite)
    if "INTERNALERROR" in run.output:
        yield "broken run", "INTERNALERROR"
        return
    if kill:
        verdicts = shown(run.output)
        counts["fault", KILL_PYTEST.kind] += 1
        right_code = run.process.returncode == -kill
    else:
        run.wait()
        verdicts = shown(run.output)
        # xdist reports a worker's death outside any phase, which junit files as an error.
        filed = {name: outcome == "passed" for name, outcome in run.outcomes.items()}
        if filed != {name: outcome == "passed" for name, outcome in verdicts}:
            yield "lost verdict", "the junit XML and the terminal disagree"
        for name, test in tests.items():
            if not re.search(test.fault.says, run.text(name)):
                yield "wrong cause", f"{name}: {test}: {run.text(name)[:200]!r}"
        right_code = run.code == any(test.fault.outcome != "passed" for test in tests.values())
    if not right_code:
        yield "wrong exit code", str(run.process.returncode)
    yield from audit_verdicts(tests, verdicts, suite.notes("ran"), MODES[mode].ranks, not kill)
    for name, outcome in verdicts:
        test = tests[name]
        counts.update([("mode", mode), ("verdict", outcome), ("fault", test.fault.kind)])
        counts["phase", test.phase] += test.fault != NONE


def rounds(total, seed):
    """Yield a mode, its tests, and a signal for pytest. Killed rounds are on top of the total."""
    rng = random.Random(seed)
    scale = min(1, total / sum(mode.size for mode in MODES.values()))
    victims = itertools.cycle(rng.sample(list(MODES), len(MODES)))
    for mode in itertools.cycle(MODES):
        size = min(total, max(1, int(MODES[mode].size * scale)))
        if scale < 1 and mode == "fresh":  # a short soak is one round of each mode
            size = total
        yield mode, plan(rng, mode, size, doomed=False), None
        total -= size
        if mode == "fresh" or not total:
            victim = next(victims)
            tests = plan(rng, victim, max(2, round(min(20, MODES[victim].size) * scale)), True)
            yield victim, tests, rng.choice([signal.SIGKILL, signal.SIGTERM])
        if not total:
            return


def play_round(number, mode, tests, kill):
    """Print the round's violations, keep its directory if it has any, and return its counts."""
    path, found, counts = Path(tempfile.mkdtemp(prefix="soak-")), [], Counter()
    try:
        with Suite(path) as suite:
            found.extend(play(suite, mode, tests, kill, counts))
    except AssertionError as error:  # the suite's own check of what is left
        found = found or [("broken run", str(error))]
    for kind, detail in found:
        counts["violation", kind] += 1
        print(f"round {number} ({mode}, kept in {path}): {kind}: {detail}", flush=True)
    if not found:
        shutil.rmtree(path)
    return counts


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--tests", type=int, default=5000, help="how many get a verdict, at least")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--round", type=int, help="run only this round of that soak")
    parser.add_argument("--jobs", type=int, default=3, help="how many rounds run at once")
    options = parser.parse_args(argv)
    if min(options.tests, options.jobs) < 1:
        parser.error("--tests and --jobs must be at least 1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    began, numbered = time.monotonic(), enumerate(rounds(options.tests, options.seed))
    chosen = [(number, *each) for number, each in numbered if options.round in (None, number)]
    if not chosen:
        parser.error(f"that soak has no round {options.round}")
    with ProcessPoolExecutor(options.jobs) as pool:
        counts = sum(pool.map(play_round, *zip(*chosen, strict=True)), Counter())
    print(f"seed {options.seed}: {len(chosen)} rounds in {time.monotonic() - began:.0f} s")
    for topic in ("verdict", "mode", "fault", "phase"):
        row = (f"{name} {n}" for (key, name), n in counts.most_common() if key == topic)
        print(f"{topic}s: {', '.join(row)}")
    print("violations:", ", ".join(f"{kind} {counts['violation', kind]}" for kind in VIOLATIONS))
    return int(any(counts["violation", kind] for kind in VIOLATIONS))


if __name__ == "__main__":
    sys.exit(main())
