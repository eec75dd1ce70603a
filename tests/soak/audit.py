"""Compares what a run reported, and left behind, with what it should have."""

import fcntl
import re
import time
from collections import Counter

from .plans import EARLY, KILL_WORKER, OF_ONE_RANK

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


def shown(output):
    """The verdicts in the output of -v, which unlike junit XML survives a killed pytest."""
    word = "(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)"
    test = r"(?:test_\w+\.py::(?=test)|(?=test_\d+\.py::__main__))(test_\d+)\S*"
    serial = re.findall(rf"(?m)^{test} {word}", output)
    workers = re.findall(rf"\] {word} {test}", output)
    modules = dict.fromkeys(re.findall(r"_ (ERROR) collecting (test_\d+)\.py _", output))
    found = serial + [pair[::-1] for pair in (*workers, *modules)]
    return [(name, word.lower()) for name, word in found]


def filed(run):
    """From junit XML: each test's first words, or None if it passed."""
    found = {}
    for case in run.cases:
        name = case.get("classname" if case.get("name") == "__main__" else "name")
        found.setdefault(name, None)
        for part in case:
            if part.tag in ("failure", "error", "skipped") and found[name] is None:
                is_ours = part.get("message") == "collection failure"
                found[name] = (part.text if is_ours else part.get("message")).partition("\n")[0]
    return found


def audit_causes(tests, first_lines):
    for name, test in tests.items():
        line = first_lines.get(name) or ""
        is_a_ranks = test.rank and test.fault.kind in OF_ONE_RANK
        if not re.search(test.fault.says, line) or (
            is_a_ranks and f"rank {test.rank}:" not in line
        ):
            yield "wrong cause", f"{name}: {test}: {line[:200]!r}"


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
        elif outcome != test.outcome and (outcome, test.fault) != ("error", KILL_WORKER):
            yield "wrong verdict", f"{name} {outcome}: {test}"


def audit_outlived(round_, names):
    """``names``: the tests that were reported while a process of theirs still ran."""
    for name in names:
        test = round_.tests[name]
        is_shared = round_.features & {"scope", "shared"} or test.phase in EARLY
        if not is_shared and test.fault != KILL_WORKER:
            yield "leftover process", f"it outlived {name}: {test}"


def remains(suite, killed):
    for process in suite.processes():
        yield "leftover process", str(process)
    for path in suite.tmp.iterdir():
        # torch removes this directory of its own at exit, which no killed process gets to do.
        if not (killed and (path / "_remote_module_non_scriptable.py").exists()):
            yield "temporary file", path.name
    for path in suite.path.glob("locks/*/*/*.lock"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield "held lock", path.name


def audit_remains(suite, killed=False, patience=15):
    """Waits for locks too: a dying process loses its environment before it closes its files."""
    limit = time.monotonic() + patience
    while (left := list(remains(suite, killed))) and time.monotonic() < limit:
        time.sleep(0.02)
    return left
