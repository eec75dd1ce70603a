"""Asks plain pytest what a suite should give in a mode, and says how the mode's run differs."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePath

from .modes import Mode
from .runs import LAST_FAILED, PLUGIN, Result
from .suites import options_of

PLAIN = Mode()


class Oracle:
    """One suite, and what plain pytest gives for it. Modes share the plain runs."""

    def __init__(self, runner, suite):
        self._runner, self._suite = runner, suite
        self._plain_runs = {}

    def disagreements(self, mode):
        """Return a line for each difference from plain pytest."""
        expected, found = self.expected(mode), self.found(mode)
        if expected.code not in (0, 1, 2, 5):
            raise RuntimeError(f"plain pytest cannot run {self._suite}:\n{expected.output}")
        if _is_refusal(found, self._suite.refusals):
            return []
        return list(differences(expected, found, mode, self._suite.leaks))

    def found(self, mode, **patience):
        args = ["-p", PLUGIN, *options_of(mode), *self._suite.args_for(mode)]
        files = self._suite.files_for(mode) | self._cache(mode)
        return self._runner.isolating.run(files, args, {}, **patience)

    def expected(self, mode):
        args = self._suite.args_for(mode)
        if not (mode.alone and self._suite.leaks):  # otherwise one run says the same, and more
            return self._plain(args, mode.env, self._cache(mode))
        names = [name for name in self._suite.files if PurePath(name).name.startswith("test_")]
        return _together([self._plain([*args, name], mode.env, {}) for name in names])

    def _cache(self, mode):
        if not self._suite.second_run:
            return {}
        failed = self._plain([], mode.env, {}).files.get(LAST_FAILED, [])
        return {LAST_FAILED: json.dumps(dict.fromkeys(failed, True))}

    def _plain(self, args, env, cache):
        key = repr((args, env, cache))
        if key not in self._plain_runs:
            files = self._suite.files_for(PLAIN) | cache
            self._plain_runs[key] = self._runner.plain.run(files, args, env)
        return self._plain_runs[key]


def _together(results):
    codes = {result.code for result in results}
    whole = Result(max(codes - {5}, default=5))  # 5: this file had no test
    for result in results:
        whole.output += result.output
        whole.tests += result.tests
        whole.counts += result.counts
        for name, lines in result.files.items():
            whole.files[name] = whole.files.get(name, []) + lines
    return whole


def _is_refusal(result, causes):
    stopped = result.code in (2, 4) and "bodies.log" not in result.files
    # A test that only its env defines is found as the others run, and fails the run at its end.
    unseen = result.output.partition("were never collected:")[2] if result.code == 1 else ""
    return any(cause in (result.output if stopped else unseen) for cause in causes)


def differences(expected, found, mode, leaks=False):
    if mode.ranks > 1:
        expected, found = _one_failure_each(expected), _one_failure_each(found)
    if expected.code != found.code:
        yield f"exit code: {found.code}, but plain pytest's is {expected.code}"
    yield from _unequal("tests", map(" ".join, expected.tests), map(" ".join, found.tests))
    if expected.counts != found.counts:
        yield f"summary: {dict(found.counts)}, but plain pytest's is {dict(expected.counts)}"
    in_order = mode.ordered and not (mode.alone and leaks)
    if in_order and expected.tests != found.tests and sorted(expected.tests) == sorted(found.tests):
        yield f"order: {found.tests}, but plain pytest's is {expected.tests}"
    # A report of ranks has all their output, while pytest drops that of a failed unittest subtest.
    failed = {test.rpartition("::")[2] for test, how in expected.tests if "failure" in how}
    allowed = {f"printed:{name}" for name in failed if mode.ranks > 1} - _printed(expected)
    yield from _unequal("printed", _printed(expected), _printed(found) - allowed)
    for name in sorted({*expected.files, *found.files}):
        wanted, written = expected.files.get(name, []), found.files.get(name, [])
        if name != LAST_FAILED and not name.endswith(".log"):
            if expected.files.get(name) != found.files.get(name):
                yield f"{name}: {found.files.get(name)}, but plain pytest's is {expected.files.get(name)}"
            continue
        if name == "neighbours.log" and not mode.alone:
            continue  # what another file left in memory is promised neither way
        if name == "bodies.log":
            wanted, written = (
                _bodies(wanted * mode.ranks, expected, mode),
                _bodies(written, expected, mode),
            )
        elif name.endswith(".log"):  # imports and fixtures are repeated in each process
            wanted, written = set(wanted), set(written)
        yield from _unequal(name, wanted, written)


def _one_failure_each(result):
    """Join a failure and the error in its teardown, as the one report for all ranks does."""
    tests, counts = [], result.counts.copy()
    for test, outcome in result.tests:
        last, before = tests[-1] if tests else ("", "")
        if last == test and before.startswith("failure") and outcome.startswith("error"):
            outcome = f"{tests.pop()[1]} {outcome.removeprefix('error')}"
            counts["error"] -= 1
        first, *rest = outcome.split()
        tests.append((test, " ".join([first, *sorted(set(rest))])))
    return replace(result, tests=tests, counts=+counts)


def _printed(result):
    return set(re.findall(r"printed:\w+", result.output))


def _bodies(lines, expected, mode):
    """Count a line once if its test does not pass on ranks, since one rank then stops the rest.

    A line's first word is the name of its test.
    """
    if mode.ranks == 1:
        return lines
    stopped = {
        test.partition("[")[0].rpartition("::")[2]
        for test, outcome in expected.tests
        if not outcome.startswith("passed")
    }
    once = {line for line in lines if line.split()[0] in stopped}
    return [*once, *(line for line in lines if line not in once)]


def _unequal(what, wanted, found):
    wanted, found = Counter(wanted), Counter(found)
    for word, lines in (("missing", wanted - found), ("extra", found - wanted)):
        for line in sorted(lines.elements()):
            yield f"{what}: {word} {line}"
