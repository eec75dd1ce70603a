"""The one set of rules for threads, ranks and hosts."""

import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_xla_isolate._diagnostics.report import Style
from pytest_xla_isolate._model.attempt import Attempt, Evidence
from pytest_xla_isolate._model.causes import Refused
from pytest_xla_isolate._model.facts import Facts
from pytest_xla_isolate._model.outcome import Finding, Kind, Verdict, combine, decide
from pytest_xla_isolate._pod import remote

own_findings = st.lists(st.tuples(st.sampled_from(Kind), st.integers(0, 3)), max_size=2)


def outcomes(stories):
    return [
        decide([Finding(kind, Refused(kind.value), who, order) for kind, order in story])
        for who, story in enumerate(stories)
    ]


participants = st.lists(own_findings, min_size=1, max_size=5).map(outcomes)


@st.composite
def on_hosts(draw):
    parts = draw(participants)
    cuts = sorted(draw(st.sets(st.integers(0, len(parts)))) | {0, len(parts)})
    return parts, [parts[start:end] for start, end in itertools.pairwise(cuts)]


@settings(max_examples=300)
@given(participants, st.randoms(use_true_random=False))
def test_the_order_of_participants_does_not_matter(parts, random):
    assert combine(random.sample(parts, len(parts))) == combine(parts)


@settings(max_examples=300)
@given(on_hosts())
def test_grouping_ranks_into_hosts_does_not_matter(case):
    parts, hosts = case
    assert combine(map(combine, hosts)) == combine(parts)


@settings(max_examples=300)
@given(on_hosts())
def test_nor_does_it_once_the_hosts_outcomes_have_been_sent(case):
    parts, hosts = case
    said = []
    for host in hosts:
        own = [
            decide([replace(finding, participant=index) for finding in part.findings])
            for index, part in enumerate(host)
        ]
        attempt = Attempt(None, combine(own), Facts(), [], 0, [Evidence()] * len(own))
        said.append(
            json.loads(
                json.dumps({"test": "t", "busy": False, **remote.describe(attempt, Style())})
            )
        )
    assert remote.next_step(said, [], str)["verdict"] == combine(parts).verdict.value


@settings(max_examples=300)
@given(participants)
def test_no_failed_part_gives_a_pass(parts):
    whole = combine(parts)
    assert (whole.verdict is Verdict.PASSED) == all(p.verdict is Verdict.PASSED for p in parts)
    if any(part.verdict is Verdict.FAILED for part in parts):
        assert whole.verdict in (Verdict.FAILED, Verdict.XFAILED)
    if any(finding.kind is Kind.FAILURE for finding in whole.findings):
        assert whole.verdict is Verdict.FAILED
    assert bool(whole.causes) == (whole.verdict is not Verdict.PASSED)


@pytest.mark.parametrize(
    ("ranks", "verdict", "causes"),
    [
        ("skip skip", "skipped", [0, 1]),
        ("- skip", "failed", [1]),
        ("xfail skip", "failed", [1]),
        ("secondary failure unfinished", "failed", [1, 0]),
        ("- secondary", "failed", [1]),
        ("- unfinished", "failed", [1]),
        ("secondary xpass unfinished xfail", "xfailed", [3]),
        ("xpass xpass", "failed", [0, 1]),
    ],
)
def test_the_first_cause_leads(ranks, verdict, causes):
    stories = [[] if name == "-" else [(Kind(name), n)] for n, name in enumerate(ranks.split())]
    whole = combine(outcomes(stories))
    assert (whole.verdict.value, [finding.participant for finding in whole.causes]) == (
        verdict,
        causes,
    )
