"""Measures ``--xla-predict=lowering`` against JAX's own tests, which say what runs on a TPU.

    python benchmarks/tpu_lowering.py CHECKOUT runs     # these must not be flagged
    python benchmarks/tpu_lowering.py CHECKOUT pallas   # nor these
    python benchmarks/tpu_lowering.py CHECKOUT missing  # these must be
    python benchmarks/tpu_lowering.py CHECKOUT time

CHECKOUT is JAX's repository at the installed release. A test counts as running on a TPU if its
BUILD file says so, and it asks no question about the device that a TPU would answer differently,
other than to choose a tolerance. This file is also the plugin that records those questions. JAX is
never told that it has a TPU.
"""

import argparse
import ast
import functools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import unittest
import zlib
from collections import Counter
from pathlib import Path

import pytest

RUNS = """core lax lax_numpy lax_numpy_indexing lax_numpy_operators lax_numpy_reducers
lax_numpy_einsum lax_numpy_ufuncs lax_control_flow lax_vmap lax_autodiff lax_scipy batching dtypes
custom_api fft linalg nn random python_callback debugging_primitives checkify jaxpr_effects pjit
shard_map mutable_array image scipy_signal scipy_stats export"""
PALLAS = "pallas tpu_pallas ops tpu_ops indexing tpu_pallas_state"
# The tests that skip a TPU for an operation that it lacks, by their file.
MISSING = {
    "linalg": "test_?(Eig(?!h)|Hessenberg|Tridiagonal[0-9]|Schur|Funm|Sqrtm|Rsf2csf|.*sylvester)",
    "polynomial": "testRoots",
    "ffi": "test_(ffi_call|ffi_call_batching|shard_map|batch_partitioning)[0-9]*$",
    "sparse": "test_sparse_qr_linear_solver",
    "buffer_callback": "test_",
}
TIMED = "lax lax_numpy lax_control_flow linalg shard_map"
# A Pallas test's setUp skips the CPU with these words. The prediction lets it run there.
NEEDS_A_TPU = re.compile(
    "works only in interpret mode|requires TPUs|supported on non-TPU|on TPU v4|DMAs not supported"
)
# So do the classes with INTERPRET, in their setUp.
SKIPS_A_TPU = re.compile("AdvancedIndexerOpsTest|PallasCallAutodifferentiationTest")
_asked = []


def pytest_collectstart():
    from jax._src import pallas
    from jax._src import test_util as jtu

    if hasattr(jtu, "is_recorded"):
        return
    jtu.is_recorded = True
    source = Path(os.environ["LOWERING_CHECKOUT"], "jax", "_src")
    pallas.__path__.append(str(source / "pallas"))  # for the helpers that the wheel leaves out
    sys.modules["jax._src"].__path__.append(str(source))
    _record(jtu, "test_device_matches", lambda kinds: ("cpu" in kinds) != ("tpu" in kinds))
    for name in ("device_under_test", "is_device_tpu", "is_device_tpu_at_least", "is_cloud_tpu"):
        _record(jtu, name)
    _record(jtu, "get_tpu_version")
    _record(sys.modules["jax"], "default_backend")
    skip = unittest.TestCase.skipTest

    def skip_unless_for_want_of_a_tpu(self, reason):
        if not (_is_a_pallas_setup(sys._getframe(1)) and NEEDS_A_TPU.search(reason)):
            skip(self, reason)

    unittest.TestCase.skipTest = skip_unless_for_want_of_a_tpu


def _is_a_pallas_setup(frame):
    return frame.f_code.co_name == "setUp" and "/pallas/" in frame.f_code.co_filename


def _record(module, name, differs=lambda *_, **__: True):
    ask = getattr(module, name)

    def recorded(*args, **kwargs):
        frame = sys._getframe(1)
        code = frame.f_code
        is_the_tests = code.co_filename.endswith("_test.py") or code.co_name == "<lambda>"
        if is_the_tests and differs(*args, **kwargs) and not _is_a_pallas_setup(frame):
            _asked.append(f"{Path(code.co_filename).name}:{frame.f_lineno}")
        return ask(*args, **kwargs)

    recorded.__test__ = False
    setattr(module, name, recorded)


def pytest_collection_modifyitems(items):
    """A sample of each file, by a hash of the test's name."""
    taken, chosen = Counter(), set()
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        stem = item.path.stem.removesuffix("_test")
        if os.environ["LOWERING_SET"] == "missing" and not re.match(MISSING[stem], item.name):
            continue
        if getattr(item.cls, "INTERPRET", False) or SKIPS_A_TPU.search(item.nodeid):
            continue
        if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
            continue  # slow
        taken[item.path] += 1
        if taken[item.path] <= int(os.environ["LOWERING_SAMPLE"]):
            chosen.add(item)
    items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _asked.clear()
    try:
        return (yield)
    finally:
        item.user_properties.append(("asked", " ".join(sorted(set(_asked)))))


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        found = re.search(r"- TPU lowering -+\n(.*?)(\n---|\Z)", report.longreprtext, re.DOTALL)
        row = {
            "test": report.nodeid,
            "outcome": report.outcome,
            "asked": dict(report.user_properties).get("asked", ""),
            "section": found[1] if found else "",
            "error": report.longreprtext[-300:] if report.failed else "",
        }
        with open(os.environ["LOWERING_RESULTS"], "a") as results:
            print(json.dumps(row), file=results)


def built_for_a_tpu(build):
    for call in ast.walk(ast.parse(build.read_text())):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "jax_multiplatform_test":
            given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
            if "tpu" in given.get("enable_backends", "tpu") + given.get("enable_configs", ""):
                yield from re.findall(r"(\w+)_test\.py", given["srcs"])


def run(options, files, *flags):
    """The CPU seconds of a pytest run, which adds to the results."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path[1:]]),
        "LOWERING_CHECKOUT": str(options.checkout.resolve()),
        "LOWERING_SET": options.set,
        "LOWERING_SAMPLE": str(options.sample),
        "LOWERING_RESULTS": str(options.results.resolve()),
    }
    command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "-q", "--noconftest"]
    command += ["-s"]  # JAX's helpers read the sys.stdout that they saw when we imported them
    command += ["-p", "no:cacheprovider", "--tb=native", "--no-summary", "--xla-isolate=shared"]
    command += ["--xla-timeout=120", "--continue-on-collection-errors", *flags, *files]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, cwd=options.checkout / "tests", env=environment, check=False)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@functools.cache
def only_sets_a_tolerance(tests, site):
    name, line = site.split(":")
    path = next(tests.rglob(name), None)  # none for a decorator that skips
    for node in ast.walk(ast.parse(path.read_text())) if path else ():
        asks = node.test if isinstance(node, ast.If) else node
        if isinstance(node, ast.If | ast.Assign) and asks.lineno <= int(line) <= asks.end_lineno:
            return all(
                isinstance(inner, ast.If)
                or (isinstance(inner, ast.Assign) and "tol" in ast.unparse(inner.targets[0]))
                for inner in ast.walk(node)
                if isinstance(inner, ast.stmt)
            )
    return False


def runs_on_a_tpu(tests, row):
    return not SKIPS_A_TPU.search(row["test"]) and all(
        only_sets_a_tolerance(tests, site) for site in row["asked"].split()
    )


def summarize(options):
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    ran = [
        row for row in {row["test"]: row for row in rows}.values() if row["outcome"] != "skipped"
    ]
    tests = options.checkout / "tests"
    counted = [row for row in ran if options.set == "missing" or runs_on_a_tpu(tests, row)]
    flagged = [row for row in counted if re.search("cannot lower|a fault", row["section"])]
    for row in counted:
        if row["outcome"] != ("failed" if options.set == "missing" else "passed"):
            print(row["test"], row["outcome"], row["section"] or row["error"], sep="\n    ")
    limits = sum("limit of the interpreter" in row["section"] for row in counted)
    failed = sum(row["outcome"] == "failed" for row in counted) - len(flagged) - limits
    print(f"{len(ran)} ran, {len(counted)} count: {len(flagged)} flagged,", end=" ")
    print(f"{limits} beyond the interpreter, {failed} else failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("set", choices=["runs", "pallas", "missing", "time"])
    parser.add_argument("--files", nargs="*", help="instead of the set's, without _test.py")
    parser.add_argument("--sample", type=int, default=100, help="tests of each file")
    parser.add_argument("--results", type=Path, help="a file of JSON lines, which is added to")
    options = parser.parse_args()
    options.results = options.results or Path(tempfile.mkdtemp(), "results.jsonl")
    sets = {"runs": RUNS, "pallas": PALLAS, "missing": " ".join(MISSING), "time": TIMED}
    names = sets[options.set].split() if options.files is None else options.files
    folder = "pallas" if options.set == "pallas" else ""
    if options.set != "missing":
        on_a_tpu = set(built_for_a_tpu(options.checkout / "tests" / folder / "BUILD"))
        print("not built for a TPU:", *sorted(set(names) - on_a_tpu))
        names = [name for name in names if name in on_a_tpu]
    files = [str(Path(folder, f"{name}_test.py")) for name in names]
    if options.set == "time":
        without, predicted = run(options, files), run(options, files, "--xla-predict=lowering")
        print(f"CPU seconds: {predicted:.1f} against {without:.1f}, {predicted / without:.2f}")
        return
    if files:
        run(options, files, "--xla-predict=lowering")
    summarize(options)


if __name__ == "__main__":
    main()
