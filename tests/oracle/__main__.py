"""Compares generated suites in every mode with plain pytest: `python -m tests.oracle --help`."""

import argparse
import contextlib
import itertools
import queue
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from .compare import Oracle
from .modes import MODES
from .runs import Runner
from .search import drawn, report


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.oracle", description=__doc__)
    parser.add_argument("--suites", type=int, default=100, help="how many different suites")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many suites run at once")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--rotate", action="store_true", help="run each suite in one of the modes, taken in turn"
    )
    parser.add_argument("--start", type=int, default=0, help="leave out this many suites first")
    parser.add_argument(
        "--shrink", type=int, default=3, help="how many disagreements to shrink, for minutes each"
    )
    return parser.parse_args()


def main():
    options = parse()
    runners, wrong = queue.SimpleQueue(), 0
    ran, disagreed, seconds = Counter(), Counter(), Counter()  # by mode

    def check(number, case):
        runner, found, spent = runners.get(), {}, {}
        in_turn = options.modes[number % len(options.modes)]
        try:
            oracle = Oracle(runner, case[1])
            for name in [in_turn] if options.rotate else options.modes:
                began = time.monotonic()
                if lines := oracle.disagreements(MODES[name]):
                    found[name] = lines
                spent[name] = time.monotonic() - began
        finally:
            runners.put(runner)
        return found, spent

    began = time.monotonic()
    cases = list(
        itertools.islice(drawn(options.seed), options.start, options.start + options.suites)
    )
    with contextlib.ExitStack() as stack:
        for _ in range(options.jobs):
            runners.put(stack.enter_context(Runner()))
        pool = ThreadPoolExecutor(options.jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        results = pool.map(check, itertools.count(options.start), cases)
        for index, (found, spent) in enumerate(results):
            ran.update(spent.keys())
            disagreed.update(found.keys())
            seconds.update(spent)
            if found:
                wrong += 1
                again = f"--seed {options.seed} --start {options.start + index} --suites 1"
                print(f"python -m tests.oracle {again} --modes {' '.join(found)}", flush=True)
                name, lines = next(iter(found.items()))
                shrink = wrong <= options.shrink
                with Runner() as runner:
                    print(report(runner, *cases[index], name, lines, shrink), flush=True)
            done = index + 1
            if done % 50 == 0 or done == len(cases):
                rate = 60 * done / (time.monotonic() - began)
                print(f"{done} suites, {wrong} disagree, {rate:.1f} suites a minute", flush=True)
    for name, count in ran.items():
        cost = f"{seconds[name] / count:.2f} seconds a suite"
        print(f"{name}: {count} suites, {disagreed[name]} disagree, {cost}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
