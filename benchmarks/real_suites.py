"""Compare --xla-isolate=shared with plain pytest and xdist on other projects' unedited suites.

    python benchmarks/real_suites.py jax=PATH keras=PATH flax=PATH optax=PATH torch_xla=PATH
    python benchmarks/real_suites.py flax=PATH optax=PATH --runs all-cached two-jobs-cached

Each PATH is a checkout of the tag in SLICES. Run it with a Python that has that release, what its
tests import, this plugin and pytest-xdist. It exits with 1 if a verdict differs from plain
pytest's, or if a fault that it puts in does not cost exactly that test and one start.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from suites import tree_pss

SHARED = ("--xla-isolate=shared",)
WITHOUT_US = ("-p", "no:pytest_xla_isolate")
RUNS = {"plain": WITHOUT_US, "xdist": (*WITHOUT_US, "-n1"), "shared": SHARED, "faults": SHARED}
# These run only if they are named. One more run, which is not timed, first fills their cache.
CACHED = {
    "all-cached": ("--xla-isolate=all",),
    "shared-cached": SHARED,
    "two-jobs-cached": (*SHARED, "--xla-jobs=2"),
}
CRASHES, HANGS = 10, 3
SAMPLING_SECONDS = 0.5
PR_SET_CHILD_SUBREAPER = 36
QUICK_COMPILES = ("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

# Every run loads this plugin. It notes each process that collects, and puts in the faults.
PROBE = """
import ctypes, os
from pathlib import Path

import pytest
from _pytest.junitxml import mangle_test_address

HERE = Path(__file__).parent
FAULTS = dict(line.split(" ", 1)[::-1] for line in (HERE / "faults").read_text().splitlines())


def fault(item):
    return FAULTS and FAULTS.get(".".join(mangle_test_address(item.nodeid)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    (HERE / f"collected-{os.getpid()}").touch()
    items[:] = items[:: int(os.environ["PROBE_EVERY"])]
    for item in items:
        if fault(item) == "hang":
            item.add_marker(pytest.mark.timeout(2))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if fault(item) == "crash":
        ctypes.string_at(0)
    while fault(item) == "hang":  # in native code, with the GIL, and deaf to a timer's signal
        ctypes.PyDLL(None).system(b"exec sleep 1000")
"""


class Slice(NamedTuple):
    tag: str
    arguments: str
    env: tuple[tuple[str, str], ...] = ()


# Files that download nothing, import without TensorFlow, and have many short tests.
SLICES = {
    "jax": Slice(
        "jax-v0.10.2",
        """tests/api_util_test.py tests/config_test.py tests/dtypes_test.py tests/errors_test.py
        tests/jaxpr_effects_test.py tests/tree_util_test.py tests/util_test.py""",
    ),
    "keras": Slice(
        "v3.15.1",
        """keras/src/backend/common keras/src/constraints keras/src/dtype_policies
        keras/src/ops/linalg_test.py keras/src/ops/math_test.py keras/src/ops/nn_test.py
        keras/src/ops/numpy_test.py keras/src/regularizers keras/src/tree
        --ignore=keras/src/backend/common/keras_tensor_test.py
        -k 'ShapeTest or not (linalg_test or math_test or nn_test or numpy_test or VariableOps)'""",
        (("KERAS_BACKEND", "jax"),),
    ),
    "flax": Slice(
        "v0.12.7",
        """tests/core/core_frozen_dict_test.py tests/core/core_scope_test.py tests/cursor_test.py
        tests/linen/linen_module_test.py tests/nnx/graph_utils_test.py tests/nnx/module_test.py
        tests/nnx/mutable_array_test.py tests/nnx/transforms_test.py tests/nnx/variable_test.py
        tests/struct_test.py tests/traverse_util_test.py""",
        (QUICK_COMPILES, ("XLA_FLAGS", "--xla_force_host_platform_device_count=4")),
    ),
    "optax": Slice(
        "v0.2.8",
        """optax/_src/base_test.py optax/_src/float64_test.py optax/_src/numerics_test.py
        optax/_src/transform_test.py optax/_src/update_test.py optax/_src/utils_test.py
        optax/losses optax/projections optax/schedules optax/transforms optax/tree_utils
        optax/_src/alias_test.py optax/contrib/_common_test.py
        -k 'not (alias_test or _common_test) or accept or explicit_dtype or preserve_dtype'""",
        (QUICK_COMPILES,),
    ),
    "torch_xla": Slice(
        "v2.9.0",
        """test/test_async_closures.py test/test_autocast.py test/test_callback.py
        test/test_dynamic_shapes_detector.py test/test_operations.py test/test_operations_hlo.py
        test/test_ops_error_message.py test/test_placeholder.py test/test_while_loop.py
        -o pythonpath=test -o python_functions= -o python_classes=""",
    ),
}


class Result(NamedTuple):
    verdicts: dict[str, list[str]]  # by junit's name. Subtests and teardown errors add to the list
    exit_code: int
    starts: int
    seconds: float
    cpu_seconds: float
    megabytes: float


def verdicts_in(report: Path) -> dict[str, list[str]]:
    verdicts: dict[str, list[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        found = [
            child.get("type", "skipped") if child.tag == "skipped" else child.tag
            for child in case
            if child.tag in ("skipped", "failure", "error")
        ]
        name = f"{case.get('classname')}.{case.get('name')}"
        verdicts.setdefault(name, []).extend(found or ["passed"])
    return verdicts


def cpu_seconds_of_children() -> float:
    """Orphans count too, as this process adopts them."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name: str, checkout: Path, run: str, faults: dict[str, str], logs: Path) -> Result:
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{run}-", dir=logs))
    (folder / "probe.py").write_text(PROBE)
    (folder / "faults").write_text("".join(f"{kind} {test}\n" for test, kind in faults.items()))
    unwanted = ("PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")
    env = {key: value for key, value in os.environ.items() if key not in unwanted}
    env |= {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU", **dict(SLICES[name].env)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-p", "probe", f"--junitxml={folder}/junit.xml"]
    command += [f"--xla-cache={logs}/cache-{name}"] * (run in CACHED)
    command += [*(RUNS | CACHED)[run], *shlex.split(SLICES[name].arguments)]
    peak, cpu_before, began = 0.0, cpu_seconds_of_children(), time.perf_counter()
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, cwd=checkout, env=env, stdout=output, stderr=output)
        while process.poll() is None:
            peak = max(peak, tree_pss(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLING_SECONDS)
    seconds = time.perf_counter() - began
    if not (folder / "junit.xml").exists() or process.returncode not in (0, 1):
        sys.exit(f"pytest exited with {process.returncode}: see {folder}/output.txt")
    return Result(
        verdicts_in(folder / "junit.xml"),
        process.returncode,
        len(list(folder.glob("collected-*"))),
        seconds,
        cpu_seconds_of_children() - cpu_before,
        peak,
    )


def choose_faults(plain: Result) -> dict[str, str]:
    """They are spread evenly over the tests that pass, and the last test is never one."""
    passing = [test for test, verdict in plain.verdicts.items() if verdict == ["passed"]]
    count = CRASHES + HANGS
    chosen = [passing[len(passing) * (n + 1) // (count + 1)] for n in range(count)]
    return dict.fromkeys(chosen, "crash") | dict.fromkeys(chosen[2 :: count // HANGS], "hang")


def differences(plain: Result, other: Result, faults: dict[str, str], run: str) -> list[str]:
    wanted = plain.verdicts | {test: ["failure"] for test in faults}
    found = [
        f"{test}: {other.verdicts.get(test)}, not {wanted.get(test)}"
        for test in wanted | other.verdicts
        if other.verdicts.get(test) != wanted.get(test)
    ]
    if other.exit_code != (code := 1 if faults else plain.exit_code):
        found.append(f"exit code {other.exit_code}, not {code}")
    if run not in CACHED and other.starts != 1 + len(faults):
        found.append(f"{other.starts} starts, not {1 + len(faults)}")
    return found


def compare(name: str, checkout: Path, runs: list[str], repeats: int, logs: Path) -> bool:
    """Print the suite's table. Return whether every run of ours agreed with plain pytest."""
    results: dict[str, list[Result]] = {run: [] for run in ("plain", *runs)}
    differing = dict.fromkeys(results, 0)
    for run in filter(CACHED.__contains__, runs):
        cold = measure(name, checkout, run, {}, logs)
        print(f"{name}, {run}: filled the cache in {cold.seconds:.1f} s", flush=True)
    for repeat in range(repeats):
        for run in reversed(results) if repeat % 2 else results:
            if run == "faults" and repeat:
                continue
            faults = choose_faults(results["plain"][0]) if run == "faults" else {}
            results[run].append(measure(name, checkout, run, faults, logs))
            found = differences(results["plain"][0], results[run][-1], faults, run)
            differing[run] += len(found)
            for difference in found:
                print(f"{name}, {run}: {difference}", flush=True)
    counts = Counter(verdict[0] for verdict in results["plain"][0].verdicts.values())
    print(f"\n{name} ({SLICES[name].tag}): {counts.total()} tests, {dict(counts)}\n")
    print("| Run | Repeats | Differences | Starts | Wall, s | CPU, s | Peak PSS, MB |")
    print("|---|---|---|---|---|---|---|")
    for run, repeated in results.items():
        cells = [run, len(repeated), differing[run], repeated[0].starts]
        for field in ("seconds", "cpu_seconds", "megabytes"):
            value, base = (
                statistics.median(getattr(result, field) for result in side)
                for side in (repeated, results["plain"])
            )
            cells.append(f"{value:.1f} ({value / base:.2f})")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return not any(count for run, count in differing.items() if run != "xdist")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", metavar="NAME=PATH")
    others = [run for run in RUNS if run != "plain"]
    parser.add_argument(
        "--runs", nargs="*", choices=[*others, *CACHED], default=others, help="besides plain"
    )
    parser.add_argument("--repeats", type=int, default=1, help="of every run but faults")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth test")
    options = parser.parse_args()
    os.environ["PROBE_EVERY"] = str(options.every)
    checkouts = {name: path for name, _, path in (suite.partition("=") for suite in options.suites)}
    for name, path in checkouts.items():
        if name not in SLICES or not os.path.isdir(path):
            parser.error(f"{name}={path}: give one of {', '.join(SLICES)}, and its checkout")
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    logs = Path(tempfile.mkdtemp(prefix="real-suites-"))
    print(f"Each run's output is kept in {logs}", flush=True)
    agreed = [
        compare(name, Path(path), options.runs, options.repeats, logs)
        for name, path in checkouts.items()
    ]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
