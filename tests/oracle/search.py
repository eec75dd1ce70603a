"""Draws suites from a seed, and shrinks one on which a mode disagrees with plain pytest.

Drawing is apart from running, so the suites do not depend on how many run at once, and a run goes
on after a disagreement. To shrink a suite, Hypothesis draws its batch again.
"""

import contextlib
import itertools

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings

from .compare import Oracle
from .modes import MODES
from .strategies import suites
from .suites import as_script

SETTINGS = settings(
    max_examples=100,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


def _explore(batch, visit):
    seed(batch)(SETTINGS(given(suites())(lambda suite: visit(suite))))()


def drawn(first_seed):
    """Yield different suites without end, each after the seed of its batch."""
    seen = set()
    for number in itertools.count():
        batch, found = f"{first_seed}.{number}", []
        _explore(batch, found.append)
        for suite in found:
            if repr(suite) not in seen:
                seen.add(repr(suite))
                yield batch, suite


class _Disagreement(Exception):
    pass


def shrunk(batch, suite, disagrees):
    """Return the smallest suite found for which `disagrees` is true, starting from this one."""
    answers, failing = {repr(suite): True}, []

    def visit(candidate):
        if failing or candidate == suite:
            if repr(candidate) not in answers:
                answers[repr(candidate)] = disagrees(candidate)
            if answers[repr(candidate)]:
                failing.append(candidate)
                raise _Disagreement

    with contextlib.suppress(_Disagreement):
        _explore(batch, visit)
    return failing[-1] if failing else suite


def report(runner, batch, suite, name, lines, shrink=True):
    """Describe a disagreement: how the runs differ, and commands that show it."""
    mode, found = MODES[name], {repr(suite): lines}

    def disagrees(candidate):
        found[repr(candidate)] = Oracle(runner, candidate).disagreements(mode)
        return bool(found[repr(candidate)])

    if shrink:
        suite = shrunk(batch, suite, disagrees)
    head = [f"The mode {name!r} disagrees with plain pytest:", *found[repr(suite)]]
    return "\n  ".join(head) + f"\nTo see it, in an empty directory:\n\n{as_script(suite, mode)}\n"
