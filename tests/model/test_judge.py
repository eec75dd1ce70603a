"""Properties of one process's outcome, over generated logs."""

import itertools
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_xla_isolate._model import events as e
from pytest_xla_isolate._model.judge import Expected, judge
from pytest_xla_isolate._model.outcome import Verdict, combine

PHASES = ("setup", "call", "teardown")


def report(when, outcome="passed"):
    return e.Report(when, outcome)


PROOF = [
    *(e.Phase("setup"), report("setup")),
    *(e.Phase("call"), e.Entered(), report("call")),
    *(e.Phase("teardown"), report("teardown")),
    *(e.Finished(), e.Exited(0)),
]
NEEDED = [event for event in PROOF if not isinstance(event, e.Phase)]
TROUBLE = [
    *(report(when, outcome) for when in PHASES for outcome in ("failed", "xpassed", "stopped")),
    *(e.Exited(code) for code in (1, -signal.SIGSEGV, -signal.SIGKILL)),
    *(e.Overdue(1), e.OverLimit(1, 2), e.Trouble("?"), e.Stopped()),
]
OTHER = [
    e.Leaving(0),
    e.Leaving(3),
    e.Debugging(),
    e.KernelKilled(),
    e.Raised("call", (("m", "E"),), ""),
]


def passes(log, size, stays=False):
    outcome = combine(judge(log, index, Expected(exits=not stays)) for index in range(size))
    return outcome.verdict is Verdict.PASSED


@st.composite
def logs(draw):
    """Each process's proof, with events dropped, added and swapped, and then interleaved."""
    stories = []
    for _ in range(draw(st.integers(1, 3))):
        story = list(PROOF)
        for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
            place = draw(st.integers(0, len(story) - 1))
            if draw(st.booleans()):
                story.insert(draw(st.integers(0, len(story) - 1)), story.pop(place))
            elif draw(st.booleans()):
                del story[place]
            else:
                story.insert(place, draw(st.sampled_from(TROUBLE + OTHER + PROOF)))
        stories.append(story)
    turns = draw(st.permutations([i for i, story in enumerate(stories) for _ in story]))
    readers = [iter(story) for story in stories]
    return stories, [(index, next(readers[index])) for index in turns]


@settings(max_examples=500)
@given(logs())
def test_nothing_short_of_the_full_proof_is_a_pass(case):
    stories, log = case
    if passes(log, len(stories)):
        for story in stories:
            assert all(event in story for event in NEEDED)
            assert not any(event in story for event in TROUBLE)
    else:
        assert any(story != PROOF for story in stories)


@pytest.mark.parametrize("stays", [False, True])
def test_no_part_of_the_proof_can_be_left_out(stays):
    needed = NEEDED[:-1] if stays else NEEDED  # a process that stays has not exited
    for kept in itertools.product([True, False], repeat=len(needed)):
        assert passes([(0, event) for event in itertools.compress(needed, kept)], 1, stays) == all(
            kept
        )
