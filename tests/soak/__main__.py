"""A seeded soak: python -m tests.soak --faults 5000 --seed 1

Each round combines the plugin's features at random, generates a suite whose right verdicts are
known, runs a real pytest on it, and audits the verdicts and what is left behind. The seed fixes
the suites, but not the timing of a run.
"""

import argparse
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.harness import Suite, until

from . import audit, plans, suites


def play(suite, round_, counts):
    """Run one round, and yield each violation."""
    tests, kill = round_.tests, round_.kill
    suites.write(suite, round_)
    # pytest keeps its own base directory on purpose, so that one is not a leftover.
    common = "-v", "--tb=short", f"--basetemp={suite.path / 'base'}"
    run = suite.start(*common, *suites.options(round_), JAX_PLATFORMS="cpu")

    def over():
        return run.process.poll() is not None

    try:
        if kill:
            until(lambda: over() or suite.notes("doomed"), "the doomed test")
            run.process.send_signal(kill)
        while not over():  # a long round is no hang, as long as it reports
            size = run.log.stat().st_size
            until(lambda size=size: over() or run.log.stat().st_size > size, "pytest")
            time.sleep(0.1)
    except AssertionError as error:
        yield "hung run", str(error)
        run.process.kill()
        run.process.wait()
        return
    # Whether a process that has imported the framework itself is killed.
    killed = kill or any(test.fault == plans.KILL_WORKER for test in tests.values())
    killed = killed or bool(round_.features & {"shared", "fresh"})
    yield from audit.audit_remains(suite, killed)
    yield from audit.audit_outlived(round_, suite.notes("outlived"))
    if "INTERNALERROR" in run.output:
        yield "broken run", "INTERNALERROR"
        return
    verdicts = audit.shown(run.output)
    if kill:
        counts["fault", plans.KILL_PYTEST.kind] += 1
        right_code = run.process.returncode == -kill
    else:
        filed = audit.filed(run.wait())
        passed = {name: outcome == "passed" for name, outcome in verdicts}
        if passed != {name: line is None for name, line in filed.items()}:
            yield "lost verdict", "the junit XML and the terminal disagree"
        yield from audit.audit_causes(tests, filed)
        right_code = run.code == any(test.outcome != "passed" for test in tests.values())
    if not right_code:
        yield "wrong exit code", str(run.process.returncode)
    yield from audit.audit_verdicts(tests, verdicts, suite.notes("ran"), round_.ranks, not kill)
    for name, outcome in verdicts:
        test = tests[name]
        counts.update([("verdict", outcome), ("fault", test.fault.kind)])
        if test.fault != plans.NONE:
            counts.update(("feature", feature) for feature in round_.features - {"scripts"})
            counts["feature", "scripts"] += test.script
            counts["phase", test.phase] += 1


def play_round(number, round_):
    """Print the round's violations, keep its directory if it has any, and return its counts."""
    path, found, counts = Path(tempfile.mkdtemp(prefix="soak-")), [], Counter()
    try:
        with Suite(path) as suite:
            found.extend(play(suite, round_, counts))
    except AssertionError as error:  # the suite's own check of what is left
        found = found or [("broken run", str(error))]
    features = ", ".join(sorted(round_.features))
    for kind, detail in found:
        counts["violation", kind] += 1
        print(f"round {number} ({features}; kept in {path}): {kind}: {detail}", flush=True)
    if not found:
        shutil.rmtree(path)
    return counts


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=5000, help="how many to inject, at least")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=1200, help="the most tests in a round")
    parser.add_argument("--framework", choices=["torch_xla", "jax"], help="for each test to use")
    parser.add_argument("--round", type=int, help="run only this round of that soak")
    parser.add_argument("--jobs", type=int, default=3, help="how many rounds run at once")
    options = parser.parse_args(argv)
    if min(options.faults, options.size, options.jobs) < 1:
        parser.error("--faults, --size and --jobs must be at least 1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rounds = plans.rounds(options.faults, options.seed, options.framework, options.size)
    began, numbered = time.monotonic(), enumerate(rounds)
    chosen = [
        (number, generated) for number, generated in numbered if options.round in (None, number)
    ]
    if not chosen:
        parser.error(f"that soak has no round {options.round}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        counts = sum(pool.map(play_round, *zip(*chosen, strict=True)), Counter())
    faults = sum(n for (key, kind), n in counts.items() if key == "fault" and kind != "none")
    seconds = time.monotonic() - began
    print(f"seed {options.seed}: {faults} faults in {len(chosen)} rounds and {seconds:.0f} s")
    for topic in ("verdict", "feature", "fault", "phase"):
        row = (f"{name} {n}" for (key, name), n in counts.most_common() if key == topic)
        print(f"{topic}s: {', '.join(row)}")
    print(
        "violations:", ", ".join(f"{kind} {counts['violation', kind]}" for kind in audit.VIOLATIONS)
    )
    return int(any(counts["violation", kind] for kind in audit.VIOLATIONS))


if __name__ == "__main__":
    sys.exit(main())
