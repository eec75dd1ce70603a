"""Draws the rounds of a soak: a combination of features, and tests whose right verdicts are known."""

import itertools
import random
import signal
from typing import NamedTuple

# "import" and "prefork" come before the test's own process. In "graph" a rank is in a collective.
EARLY = ("import", "prefork")
OWN = ("setup", "call", "teardown")
BEFORE_EXIT = (*EARLY, *OWN, "graph")
ANY = (*EARLY, *OWN, "exit")


class Fault(NamedTuple):
    kind: str
    code: str
    says: str = ""  # a pattern for the report's first line
    weight: float = 1
    phases: tuple = ANY
    outcome: str = "failed"


FATAL = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT XCPU XFSZ VTALRM "
    "PROF IO PWR SYS"
)
NONE = Fault("none", "pass", weight=8, phases=("call",), outcome="passed")
FAULTS = (
    NONE,
    Fault("assertion", "assert 1 == 2", "1 == 2|AssertionError", 4, ("call",)),
    *(
        Fault("signal", f"die(signal.SIG{name})", f"SIG{name}")
        for name in FATAL.split()
        if hasattr(signal, f"SIG{name}")  # Python 3.10 has no name for one
    ),
    Fault("signal", "segfault()", "SIGSEGV", 3, (*ANY, "graph")),
    Fault("signal", "os.abort()", "SIGABRT", 3, (*ANY, "graph")),
    Fault("exit", "os._exit(0)", "exit code 0", 4, BEFORE_EXIT),
    Fault("exit", "os._exit(3)", "exit code 3", 2, (*ANY, "graph")),
    Fault("exit", "ctypes.CDLL(None).exit(0)", "exit code 0", 2, (*EARLY, *OWN)),
    Fault("exit", "os.execvp('true', ['true'])", "exit code 0", 1, BEFORE_EXIT),
    Fault("descriptors", "os.closerange(3, 4096)", "", 3, OWN),
    Fault("descriptors", "flood()", "", 3, OWN),
    Fault("descriptors", "os.write(2, b'x' * 200_000)", outcome="passed"),
    Fault("leftover", "leave(detached=False)", outcome="passed"),
    Fault("leftover", "leave(detached=True)", outcome="passed"),
    Fault("leftover", "leave(detached=True); segfault()", "SIGSEGV"),
    Fault("hang", "hang()", "timed out", 0.15),
    Fault("hang", "hang_in_c()", "timed out", 0.1),
    Fault("stop", "os.kill(os.getpid(), signal.SIGSTOP)", "timed out", 0.15),
    Fault("fork server killed", "kill(os.getppid())", "fork server", 0.6),
)
OF_ONE_RANK = ("assertion", "signal", "exit")  # the kinds whose report must name it first
KILL_WORKER = Fault("worker killed", "kill(int(os.environ['WORKER']))", "crashed", 0.6, OWN)
KILL_PYTEST = Fault("pytest killed", "leave(detached=True); note('doomed'); hang()", phases=OWN)

# How likely a round is to have each. It has at most one mode, and at most one of xdist and jobs.
FEATURES = {
    "ranks": 0.35,
    "scope": 0.3,
    "imports": 0.4,
    "rules": 0.4,
    "scripts": 0.3,
    "prefork": 0.4,
    "simulated": 0.3,
    "jobs": 0.4,
    "xdist": 0.15,
    "fresh": 0.05,
    "shared": 0.3,
    "all": 0.4,
    "env": 0.2,
    "trace": 0.2,
    "debug": 0.05,
}
WITH_A_FRAMEWORK = {"ranks": 0.5, "fresh": 0, "cache": 0.5, "predict": 0.3}
EXCLUDES = {"xdist": {"jobs"}, "shared": {"imports", "all"}, "imports": {"all"}}
# A fault costs far more with each of these, so their rounds are that many times shorter.
COSTS = {"xdist": 6, "ranks": 8, "debug": 12, "shared": 64, "fresh": 200}


class Planned(NamedTuple):
    fault: Fault
    phase: str
    rank: str | None = None  # the only one that meets the fault
    alone: bool = False  # shares no process, even if the others do
    script: bool = False
    prefork: bool = False  # it uses a sound prefork fixture
    knock_on: bool = False  # the other rank waits to be stopped, and then fails too

    @property
    def outcome(self):
        is_a_collection_error = self.phase == "import" and self.fault.outcome == "failed"
        return "error" if is_a_collection_error else self.fault.outcome


class Round(NamedTuple):
    features: frozenset
    framework: str | None
    tests: dict
    kill: int | None  # a signal for pytest, for which one of the tests waits

    @property
    def ranks(self):
        return 2 if "ranks" in self.features else 1

    @property
    def faults(self):
        return sum(test.fault != NONE for test in self.tests.values())


def draw_features(rng, framework):
    likely = FEATURES | (WITH_A_FRAMEWORK if framework else {})
    features = {name for name, chance in likely.items() if rng.random() < chance}
    return frozenset(features.difference(*(EXCLUDES.get(name, ()) for name in features)))


def draw_test(rng, fault, features, framework, before):
    absent = {
        "import": not features & {"imports", "shared"},
        "prefork": "prefork" not in features,
        "graph": not (framework and "ranks" in features),
    }
    phase = rng.choice([phase for phase in fault.phases if not absent.get(phase)])
    rank = str(rng.randrange(2)) if "ranks" in features and phase not in EARLY else None
    # A shared process's exit is its last test's. With xdist, nobody knows which test is next,
    # and a lasting process goes on past a test that is alone.
    follows_an_exit = bool(before and before.phase == "exit")
    alone = phase == "exit" if features & {"xdist", "shared"} else follows_an_exit
    # A script may end with 0 in any way that it likes.
    can_be_a_script = phase in ("call", "exit") and fault.kind not in ("exit", "descriptors")
    script = "scripts" in features and can_be_a_script and rng.random() < 0.2
    prefork = "prefork" in features and rng.random() < 0.5
    knock_on = bool(rank) and phase == "call" and fault.kind in OF_ONE_RANK and not script
    return Planned(fault, phase, rank, alone, script, prefork, knock_on and rng.random() < 0.7)


def draw_round(rng, features, framework, size, kill=None):
    faults = FAULTS + (KILL_WORKER,) * ("xdist" in features)
    chosen = rng.choices(faults, [fault.weight for fault in faults], k=size)
    if kill:
        chosen[rng.randrange(size // 2, size)] = KILL_PYTEST
    tests, before = {}, None  # in the same file
    for index, fault in enumerate(chosen):
        test = tests[f"test_{index}"] = draw_test(rng, fault, features, framework, before)
        before = before if test.script or test.phase == "import" else test
    return Round(features, framework, tests, kill)


def rounds(faults, seed, framework=None, size=1200):
    """Yield rounds until they have that many faults. Every fifth is killed, and does not count."""
    rng = random.Random(seed)
    for number in itertools.count(1):
        features = draw_features(rng, framework)
        most = max(size // max(COSTS.get(name, 1) for name in {"", *features}), 6)
        if number % 5:
            yield (round_ := draw_round(rng, features, framework, min(faults, most)))
            faults -= round_.faults
        else:
            kill = rng.choice([signal.SIGKILL, signal.SIGTERM])
            yield draw_round(rng, features, framework, min(most, 20), kill)
        if faults <= 0:
            return
