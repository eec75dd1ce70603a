"""Time whole suites under --xla-isolate=imports: python benchmarks/suites.py [WORKLOAD ...]

It installs what it needs into .venv-bench. Each repeat runs every contender once, in turn. A time
is the wall time of the whole command, unless its row says otherwise. The contenders that start an
interpreter for each module or test run only a sample, and their rows say so.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from run import PLUGIN, SMALL, TORCH, environment, install

IMPORTS = (*PLUGIN, "--xla-isolate=imports")
ALL = (*PLUGIN, "--xla-isolate=all")
STARTS_THE_RUNTIME = f'{TORCH}\nONES = torch.ones(2, device="xla")'
TESTS_PER_MODULE = 2
SAMPLING_SECONDS = 0.1

# The conftest.py of a run whose loop is timed. Only the pytest process that we started writes.
STOPWATCH = """
import os, time
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop(session):
    began = time.perf_counter()
    result = yield
    if os.getppid() == int(os.environ["BENCHMARK_PID"]):
        (session.config.rootpath / "loop.txt").write_text(str(time.perf_counter() - began))
    return result
"""


class Suite(NamedTuple):
    modules: int
    tests: int = TESTS_PER_MODULE  # in each module
    top: str = TORCH
    environments: int = 0  # from a rules file


class Result(NamedTuple):
    seconds: float
    loop_seconds: float
    megabytes: float


class Contender(NamedTuple):
    name: str
    measure: Callable[[], float]


def tree_pss(root: int) -> float:
    """Megabytes, with each shared page counted once. A process may end while it is read."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    kibibytes, pending = 0, [root]
    while pending:
        pid = pending.pop()
        pending += children.get(pid, [])
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            kibibytes += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return kibibytes * 1024 / 1e6


class Bench:
    """Each workload returns its unit and its contenders. Ratios are to the first."""

    def __init__(self, python: Path, arguments: argparse.Namespace) -> None:
        self._python = python
        self._sample = arguments.sample
        self._scale = arguments.scale
        self._torch = not arguments.no_torch

    def modules(self) -> tuple[str, list[Contender]]:
        count = self._size(30)
        sample = min(self._sample, count)

        def one_by_one() -> float:
            return statistics.mean(self._run(Suite(1)).seconds for _ in range(sample)) * count

        scaled = f" (scaled from {sample})" if sample < count else ""
        return "s", [
            Contender(
                f"{count} modules, imports", lambda: self._run(Suite(count), IMPORTS).seconds
            ),
            Contender(f"{count} modules, one pytest for each{scaled}", one_by_one),
        ]

    def runtime(self) -> tuple[str, list[Contender]]:
        def per_test(mode: str, options: tuple[str, ...], tests: int) -> Contender:
            suite = Suite(1, tests, STARTS_THE_RUNTIME)
            return Contender(
                f"{mode} (the test loop's time, over {tests} tests)",
                lambda: 1000 * self._run(suite, options).loop_seconds / tests,
            )

        return "ms per test", [
            per_test("imports", IMPORTS, self._size(50)),
            per_test("all", ALL, self._sample),
        ]

    def environments(self) -> tuple[str, list[Contender]]:
        def under(environments: int) -> Contender:
            suite = Suite(self._size(10), environments=environments)
            return Contender(
                f"{suite.modules} modules, under {environments}",
                lambda: self._run(suite, IMPORTS).seconds,
            )

        return "s", [under(1), under(6)]

    def memory(self) -> tuple[str, list[Contender]]:
        def peak(modules: int) -> Contender:
            return Contender(
                f"{modules} modules",
                lambda: self._run(Suite(modules), IMPORTS, weigh=True).megabytes,
            )

        return "MB, peak PSS", [peak(self._size(30)), peak(self._size(300))]

    def _size(self, full: int) -> int:
        return max(1, round(full * self._scale))

    def _files(self, suite: Suite) -> dict[str, str]:
        top, body = (suite.top, SMALL) if self._torch else ("", "pass")
        tests = "".join(f"\ndef test_{n}():\n    {body}\n" for n in range(suite.tests))
        files = {f"test_{n:03}.py": f"{top}\n{tests}" for n in range(suite.modules)}
        files |= {"pytest.ini": "[pytest]\n", "conftest.py": STOPWATCH}
        if suite.environments:
            envs = ", ".join(f'{{ VARIANT = "{n}" }}' for n in range(suite.environments))
            files["rules.toml"] = f'[[rule]]\nmatch = "test_*.py"\nenv = [{envs}]\n'
            files["pytest.ini"] += "xla_rules = rules.toml\n"
        return files

    def _run(self, suite: Suite, options: tuple[str, ...] = (), weigh: bool = False) -> Result:
        """Exits unless every test passed. Weighing slows the run, so its time means little."""
        command = [self._python, "-m", "pytest", "-q", "--junitxml=junit.xml", *options]
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            for name, text in self._files(suite).items():
                (root / name).write_text(text)
            peak, began = 0.0, time.perf_counter()
            with (
                (root / "output.txt").open("w") as output,
                subprocess.Popen(
                    command, cwd=root, env=environment(), stdout=output, stderr=output
                ) as process,
            ):
                while weigh and process.poll() is None:
                    peak = max(peak, tree_pss(process.pid))
                    time.sleep(SAMPLING_SECONDS)
            seconds = time.perf_counter() - began
            expected = suite.modules * suite.tests * max(suite.environments, 1)
            if process.returncode == 0 and passed(root / "junit.xml") == expected:
                return Result(seconds, float((root / "loop.txt").read_text()), peak)
            sys.exit(
                f"not all {expected} tests passed\n{(root / 'output.txt').read_text()[-3000:]}"
            )


def passed(junit: Path) -> int:
    cases = ElementTree.parse(junit).iter("testcase")
    return sum(not {part.tag for part in case} & {"failure", "error", "skipped"} for case in cases)


WORKLOADS = {
    "modules": Bench.modules,
    "runtime": Bench.runtime,
    "environments": Bench.environments,
    "memory": Bench.memory,
}


def compare(bench: Bench, name: str, repeats: int) -> None:
    unit, contenders = WORKLOADS[name](bench)
    samples = {contender: [] for contender in contenders}
    for repeat in range(repeats):
        for contender in reversed(samples) if repeat % 2 else samples:
            samples[contender].append(contender.measure())
    first = statistics.median(samples[contenders[0]])
    for contender, figures in samples.items():
        median = statistics.median(figures)
        spread = f"{min(figures):.1f} to {max(figures):.1f}"
        cells = (name, contender.name, f"{median:.1f} {unit}", spread, f"{median / first:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--sample",
        type=int,
        default=3,
        help="modules or tests to run where each costs an interpreter (default: %(default)s)",
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="a factor on the size of each suite (default: 1)"
    )
    parser.add_argument(
        "--no-torch", action="store_true", help="empty tests with no imports, to try this script"
    )
    arguments = parser.parse_args()
    if set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"the workloads must be among {', '.join(WORKLOADS)}")
    if not all(count > 0 for count in (arguments.repeats, arguments.sample, arguments.scale)):
        parser.error("--repeats, --sample and --scale must be above 0")
    bench = Bench(install(), arguments)
    print(f"{os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}")
    print("Empty tests, without torch\n" if arguments.no_torch else "")
    print("| Workload | Contender | Median | Spread | Ratio |")
    print("|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        compare(bench, name, arguments.repeats)


if __name__ == "__main__":
    main()
