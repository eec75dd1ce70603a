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
