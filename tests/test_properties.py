"""Properties of the verdict, the wire and the parsers, over generated inputs."""

import contextlib
import itertools
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_xla_isolate import _events as e
from pytest_xla_isolate._process import wire
from pytest_xla_isolate._report.verdict import judge
from pytest_xla_isolate._settings import options, per_test, values

PHASES = ("setup", "call", "teardown")


def report(when, outcome="passed"):
    return e.Report(when, outcome, False, {"wasxfail": ""})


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
    verdict = judge(log, size, None, stays=stays)
    return not verdict.causes and verdict.xfail is None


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


plain = st.recursive(
    st.none() | st.integers() | st.text(max_size=8) | st.binary(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)
messages = st.lists(
    st.builds(e.Recorded, st.just("property"), st.text(max_size=8), plain), min_size=1, max_size=3
)


def read(chunks):
    decoder, received = wire.Decoder(e.Sent), []
    with contextlib.suppress(wire.Garbled):
        for chunk in chunks:
            for message in decoder.feed(chunk):
                received.append(message)
    return received


@settings(max_examples=25)
@given(messages, st.integers(1, 255))
def test_a_stream_cut_or_garbled_at_any_byte_gives_only_what_came_before(sent, flip):
    frames = [wire.encode(message) for message in sent]
    stream, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    for place in range(len(stream)):
        whole = sent[: sum(end <= place for end in ends)]
        assert read([stream[:place], stream[place:]]) == sent
        assert read([stream[:place]]) == whole
        assert read([stream[:place] + bytes([stream[place] ^ flip]) + stream[place + 1 :]]) == whole


PARSERS = [
    *(option.parse for option in options._OPTIONS.values()),
    *(parse for keywords in per_test._KEYWORDS.values() for parse in keywords.values()),
]
typed = st.text("0123456789.,eE-+_ kmgibs'\"[(#\n\0²", max_size=8)


@settings(max_examples=300)
@given(typed | st.floats() | st.booleans() | plain)
def test_a_parser_gives_a_value_or_says_what_it_expected(value):
    for parse in PARSERS:
        try:
            assert parse(value) is not None
        except ValueError as error:
            assert str(error)  # noqa: PT017


@given(
    st.integers(1, 999),
    st.sampled_from([("MB", 10**6), ("g", 10**9), ("GiB", 2**30), ("Mi", 2**20)]),
    st.sampled_from(["{}{}", "{} {}", " {}.0{}, ", "'{}{}'"]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_sizes_as_people_type_them(number, unit, form, case):
    assert values.size(case(form.format(number, unit[0]))) == number * unit[1]
