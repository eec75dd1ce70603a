"""Holds ``--xla-predict=precision`` against Keras's tests, which pass on real TPUs.

    python benchmarks/predict_keras.py run KERAS_CHECKOUT RESULTS [PYTEST_ARGUMENT ...]
    python benchmarks/predict_keras.py report RESULTS [RESULTS_WITHOUT_PREDICTION]

Pass ``--xla-predict=precision`` and the test files to ``run``, which adds to RESULTS and prints the
time. This file is also the run's plugin. It has Keras use its TPU tolerances and skips, while JAX
sees only the CPU, and it tries each loosened comparison at its CPU tolerance too.
"""

import functools
import inspect
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

_notes = set()
_reports = {}


def pytest_configure():
    from keras.src.testing import test_case

    test_case.uses_tpu._value = True
    for name in ("assertAllClose", "assertAlmostEqual"):
        setattr(test_case.TestCase, name, at_both_tolerances(getattr(test_case.TestCase, name)))


def at_both_tolerances(compare):
    @functools.wraps(compare)
    def both(*arguments, **keywords):
        strict = {name: value for name, value in keywords.items() if not name.startswith("tpu_")}
        if any(keywords[name] is not None for name in keywords.keys() - strict.keys()):
            _notes.add("loosened")
            try:
                compare(*arguments, **strict)
            except AssertionError:
                _notes.add("fails at its CPU tolerance")
        return compare(*arguments, **keywords)

    return both


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _notes.clear()
    began = time.process_time()
    try:
        return (yield)
    finally:
        item.user_properties += [("keras", note) for note in _notes]
        function = inspect.unwrap(item.function).__qualname__  # without absl's parameters
        item.user_properties.append(("function", f"{item.path.name}::{function}"))
        item.user_properties.append(("cpu", time.process_time() - began))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    outcomes = _reports.setdefault(report.nodeid, set())
    outcomes.add(report.outcome)
    if report.when != "teardown":
        return
    notes = [note for name, note in report.user_properties if name == "keras"]
    for _, _, checked, unchecked in getattr(report, "xla_predict", ()):
        notes += ["multiplies"] * bool(checked or unchecked)
        notes += ["rounded"] * ("rounded products" in checked)
    outcome = next(name for name in ("failed", "skipped", "passed") if name in outcomes)
    properties = dict(report.user_properties)
    line = [report.nodeid, [outcome, *notes], properties.get("function"), properties.get("cpu", 0)]
    with open(os.environ["KERAS_RESULTS"], "a") as file:
        file.write(json.dumps(line) + "\n")


def run(checkout, results, *arguments):
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
    variables = {
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
        "KERAS_RESULTS": os.path.abspath(results),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    command = [sys.executable, "-m", "pytest", "-p", "predict_keras", "--xla-isolate=shared"]
    began = time.monotonic()
    subprocess.run([*command, *arguments], cwd=checkout, env=os.environ | variables, check=False)
    used = os.times()
    cpu = used.children_user + used.children_system
    print(f"{time.monotonic() - began:.1f} s, and {cpu:.1f} s of CPU")
    lines = map(json.loads, Path(results).read_text().splitlines())
    print(f"{sum(line[-1] for line in lines):.1f} s of CPU in the bodies of all tests in {results}")


def read(results):
    lines = map(json.loads, Path(results).read_text().splitlines())
    return {test: set(notes) for test, notes, *_ in lines if "skipped" not in notes}


def report(results, without=None):
    tests = read(results)
    for test, notes in read(without).items() if without else ():
        if "failed" in notes and tests.pop(test, None):
            print("fails without prediction too:", test)
    print(len(tests), "tests:", dict(Counter(note for notes in tests.values() for note in notes)))
    for test in (test for test, notes in tests.items() if "failed" in notes):
        print("false alarm:", test)
    loosened = {test for test, notes in tests.items() if {"loosened", "multiplies"} <= notes}
    missed = {test for test in loosened if "fails at its CPU tolerance" not in tests[test]}
    print(f"{len(loosened - missed)} of {len(loosened)} loosened tests that multiply are caught")
    functions = {
        line[0]: line[2] for line in map(json.loads, Path(results).read_text().splitlines())
    }
    every, caught = ({functions[test] for test in some} for some in (loosened, loosened - missed))
    print(f"{len(caught)} of their {len(every)} functions have a case that is caught")
    for function in sorted(every - caught):
        print("no case is caught:", function)
    for test in sorted(missed):
        print("missed:", test, "(rounded)" * ("rounded" in tests[test]))


if __name__ == "__main__":
    {"run": run, "report": report}[sys.argv[1]](*sys.argv[2:])
