"""Time the plugin against its peers: python benchmarks/run.py [WORKLOAD ...]

It installs what it needs into .venv-bench, unless BENCHMARK_PYTHON names an interpreter that has
it. Each repeat runs every contender once, in turn, so that a drift in the machine's load falls on
all of them. A figure is the wall time of pytest's whole test loop, our one-off start included,
divided by the number of tests.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PLUGIN = ("-p", "pytest_xla_isolate")
# The last pytest that pytest-forked works with.
REQUIREMENTS = {
    "bench": ("pytest==9.0.2", "pytest-forked==1.7.5", "-e", f"{ROOT}[xla]"),
    "bench-jax": ("jax", "-e", str(ROOT)),
}


class Contender(NamedTuple):
    name: str
    options: tuple[str, ...] = PLUGIN
    marker: str = ""
    tests: int = 200
    body: str = ""  # in place of the workload's


def isolated(name="isolated", keywords="", tests=200):
    return Contender(name, PLUGIN, f"@pytest.mark.xla_isolated({keywords})", tests)


NONE = Contender("no isolation", ())
FORKED = Contender("pytest-forked", ("-p", "pytest_forked", "--forked"))
FLOOR = Contender("bare fork and exit", ("--floor",))

TORCH = "import torch, torch_xla, torch_xla.core.xla_model as xm"
SMALL = 'assert (torch.ones(2, device="xla") + 1).sum().item() == 4'
SUM = 'assert xm.all_reduce("sum", torch.ones(1, device="xla")).item() == 8'

FIXTURE = """
import time, psutil
from pytest_xla_isolate import xla_prefork

@pytest.fixture(scope="session", autouse=True)
@xla_prefork
def weights():
    began, value = time.monotonic(), b"w" * 500_000_000
    time.sleep(2 - (time.monotonic() - began))
    return value
"""
PRIVATE = "import psutil; assert psutil.Process().memory_full_info().uss < 50e6"
JAX_RANKS = "@pytest.mark.xla_spawn(2, framework='jax', {})"
ONE_CHIP, V4 = "@pytest.mark.xla_isolated(devices=1)", (*PLUGIN, "--xla-simulate=v4-8")


class Workload(NamedTuple):
    imports: str
    body: str
    contenders: tuple[Contender, ...]  # ratios are to the first
    whole_command: bool = False  # is timed, with its start-up and collection
    venv: str = "bench"


WORKLOADS = {
    "empty": Workload(TORCH, "pass", (FORKED, isolated())),
    "small": Workload(TORCH, SMALL, (FORKED, isolated())),
    "fresh": Workload(TORCH, SMALL, (isolated("new interpreter", "fresh=True", 1),)),
    "shared": Workload(TORCH, SMALL, (NONE, isolated("scope=module", "scope='module'"))),
    "no-torch": Workload("", "pass", (FORKED, isolated(), FLOOR, NONE)),
    "trace": Workload(
        "",
        "pass",
        (isolated(), isolated("--xla-trace")._replace(options=(*PLUGIN, "--xla-trace=run.json"))),
    ),
    "all-reduce": Workload(
        TORCH,
        SUM,
        (
            isolated("one small XLA test", tests=100)._replace(body=SMALL),
            Contender("8 ranks", PLUGIN, "@pytest.mark.xla_spawn(8)", 20),
            Contender("scope=module", PLUGIN, "@pytest.mark.xla_spawn(8, scope='module')"),
        ),
    ),
    "jax": Workload(
        "import numpy as np\nfrom jax.experimental.multihost_utils import process_allgather",
        "assert process_allgather(np.array(1)).sum() == 2",
        (
            Contender("2 ranks", PLUGIN, JAX_RANKS.format(""), 20),
            Contender("2 new interpreters", PLUGIN, JAX_RANKS.format("fresh=True"), 3),
        ),
        venv="bench-jax",
    ),
    "jobs": Workload(
        "import time",
        "time.sleep(1)",
        (
            Contender("--xla-jobs=auto", (*V4, "--xla-jobs=auto"), ONE_CHIP, 32),
            Contender("one at a time", V4, ONE_CHIP, 32),
        ),
        whole_command=True,
    ),
    "prefork": Workload(
        FIXTURE,
        "pass",
        (
            NONE._replace(tests=50),
            isolated("@xla_prefork", tests=50),
            isolated("and each checks for under 50 MB private", tests=50)._replace(body=PRIVATE),
        ),
    ),
    "scale": Workload(
        "",
        "pass",
        (
            isolated("1,000 isolated", tests=1000),
            isolated("10,000 isolated", tests=10000),
            Contender("10,000, no isolation", (), tests=10000),
        ),
    ),
    "unmarked": Workload(
        "", "pass", (Contender("plugin off", (), tests=1000), Contender("plugin on", tests=1000))
    ),
    # Slow: only when it is named.
    "all-reduce-fresh": Workload(
        TORCH,
        SUM,
        (Contender("8 new interpreters", PLUGIN, "@pytest.mark.xla_spawn(8, fresh=True)", 1),),
    ),
}

# The conftest.py of every run. Only the pytest process that we started writes results.
STOPWATCH = """
import json, os, time
import psutil, pytest

passed = []

def pytest_addoption(parser):
    parser.addoption("--floor", action="store_true")

def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.append(None)

def run_in_a_bare_fork(item):
    if not (pid := os.fork()):
        code = 1
        try:
            item.obj(0)
            code = 0
        finally:
            os._exit(code)
    if os.waitpid(pid, 0)[1] == 0:
        passed.append(None)

class Floor:
    def pytest_runtest_protocol(self, item):
        run_in_a_bare_fork(item)
        return True

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop(session):
    if session.config.option.floor:
        session.config.pluginmanager.register(Floor())
    memory, began = psutil.Process().memory_info().rss, time.perf_counter()
    result = yield
    seconds, grown = time.perf_counter() - began, psutil.Process().memory_info().rss - memory
    if os.getppid() == int(os.environ["BENCHMARK_PID"]):
        results = json.dumps([seconds, grown, len(passed)])
        (session.config.rootpath / "results.json").write_text(results)
    return result
"""

# In a real run, so that it counts only what pytest has not imported by then.
IMPORT = """
import time, pytest
class Timer:
    def pytest_cmdline_main(self):
        began = time.perf_counter()
        import pytest_xla_isolate._plugin
        print(1000 * (time.perf_counter() - began))
        return 0
pytest.main(["-c", "/dev/null", "--noconftest"], [Timer()])
"""


def environment() -> dict[str, str]:
    unwanted = ("PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "BENCHMARK_PID": str(os.getpid()),
        "JAX_PLATFORMS": "cpu",
        "PJRT_DEVICE": "CPU",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def install(venv: str = "bench") -> Path:
    if given := os.environ.get("BENCHMARK_PYTHON"):
        return Path(given)
    python = ROOT / f".venv-{venv}/bin/python"
    if not python.with_name("uv").exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "uv"], check=True)
    subprocess.run(
        [python.with_name("uv"), "pip", "install", "-q", "-p", python, *REQUIREMENTS[venv]],
        check=True,
    )
    return python


def measure(python: Path, workload: Workload, contender: Contender) -> tuple[float, float]:
    """Milliseconds per test, and megabytes that pytest grew by. Exits unless every test passed."""
    source = (
        f"import pytest\n{workload.imports}\n{contender.marker}\n"
        f"@pytest.mark.parametrize('index', range({contender.tests}))\n"
        f"def test_it(index):\n    {contender.body or workload.body}\n"
    )
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for name, text in {
            "pytest.ini": "",
            "conftest.py": STOPWATCH,
            "test_it.py": source,
        }.items():
            (root / name).write_text(text)
        command = [python, "-m", "pytest", "-q", *contender.options]
        began = time.perf_counter()
        run = subprocess.run(command, cwd=root, env=environment(), capture_output=True, text=True)
        if run.returncode == 0:
            seconds, grown, passed = json.loads((root / "results.json").read_text())
            seconds = time.perf_counter() - began if workload.whole_command else seconds
            if passed == contender.tests:
                return 1000 * seconds / passed, grown / 1e6
    sys.exit(f"{contender.name}: not every test passed\n{run.stdout[-3000:]}{run.stderr}")


def recorded(python: Path, source: str, *options: str) -> dict[str, float]:
    """The figures that a suite gives to `record_property`. Exits unless every test passed."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text(source)
        command = [python, "-m", "pytest", "-q", *PLUGIN, "--junitxml=junit.xml", *options]
        run = subprocess.run(command, cwd=directory, env=environment(), capture_output=True)
        if run.returncode:
            sys.exit(run.stdout.decode(errors="replace"))
        found = ElementTree.parse(Path(directory, "junit.xml")).iter("property")
    pairs = ((timing.attrib["name"], timing.attrib["value"]) for timing in found)
    return {name: float(value) for name, value in pairs if not name.startswith("xla_")}


def compare(name: str, repeats: int) -> None:
    workload = WORKLOADS[name]
    python = install(workload.venv)
    samples = {contender: [] for contender in workload.contenders}
    for repeat in range(repeats):
        for contender in reversed(samples) if repeat % 2 else samples:
            samples[contender].append(measure(python, workload, contender))
    first = statistics.median(ms for ms, _ in samples[workload.contenders[0]])
    for contender, results in samples.items():
        times, grown = zip(*results, strict=True)
        median = statistics.median(times)
        spread = f"{min(times):.2f} to {max(times):.2f}"
        cells = (
            name,
            contender.name,
            f"{median:.2f}",
            spread,
            f"{median / first:.2f}",
            f"{max(grown):.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def parse_arguments(description: str, workloads: dict) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", help=", ".join(workloads))
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    if set(arguments.workloads) - set(workloads) or arguments.repeats < 1:
        parser.error(f"--repeats must be 1 or more, and the workloads among {', '.join(workloads)}")
    return arguments


def main() -> None:
    arguments = parse_arguments(__doc__, WORKLOADS)
    python = install()
    imports = [
        float(subprocess.check_output([python, "-c", IMPORT], env=environment())) for _ in range(5)
    ]
    print(f"{os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}")
    print(f"Importing the plugin: {statistics.median(imports):.1f} ms\n")
    print("| Workload | Contender | Median, ms per test | Spread | Ratio | pytest grew, MB |")
    print("|---|---|---|---|---|---|")
    for name in arguments.workloads or list(WORKLOADS)[:-1]:
        compare(name, arguments.repeats)


if __name__ == "__main__":
    main()
