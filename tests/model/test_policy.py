"""Decisions that need a TPU, made on plain data."""

import pytest

from pytest_xla_isolate._model import events
from pytest_xla_isolate._model.hosts import Host, simulate
from pytest_xla_isolate._model.job import Job
from pytest_xla_isolate._model.outcome import decide
from pytest_xla_isolate._model.policy import apply_policy
from pytest_xla_isolate._model.settings import Options, Settings

REQUIRE = Options(require="TPU")


@pytest.mark.parametrize(
    ("host", "accepted"),
    [
        (Host("TPU", "v4-8", 4, 4), True),
        (Host("TPU", "unseen", 0, 0), False),
        (simulate("v4-8"), False),
    ],
)
def test_only_a_real_tpu_meets_the_requirement(host, accepted):
    assert (REQUIRE.refuse_host(host) is None) == accepted


@pytest.mark.parametrize(
    ("backends", "accepted"), [(["TPU", "TPU"], True), (["TPU", "CPU"], False)]
)
def test_every_ranks_backend_must_be_the_required_one(backends, accepted):
    log = [(index, events.Used(True, (name,), True)) for index, name in enumerate(backends)]
    outcome, _ = apply_policy(
        decide([], 2), log, Job("t", None, Settings()), REQUIRE, Host("TPU", "v4-8", 4, 4)
    )
    assert (not outcome.failures) == accepted


@pytest.mark.parametrize(
    ("host", "backends", "is_noted", "fails"),
    [
        (Host("TPU", "v4-8", 4, 4), ("CPU",), True, False),
        (Host("TPU", "v4-8", 4, 4), ("CPU", "TPU"), False, False),
        (Host("TPU", "v4-8", 4, 4), (), False, False),
        (Host("CPU", "CPU", 0, 4), ("GPU",), True, False),
        (simulate("v4-8"), ("CPU",), False, False),
        (simulate("v4-8"), ("TPU",), True, True),
    ],
)
def test_a_test_that_ran_elsewhere_than_on_its_host(host, backends, is_noted, fails):
    log = [(0, events.Used(True, backends, True))]
    outcome, facts = apply_policy(decide([], 1), log, Job("t", None, Settings()), Options(), host)
    assert any("though the host is" in note for note in facts.notes) == is_noted
    assert bool(outcome.failures) == fails
