"""Decisions that need a TPU, made on plain data."""

import pytest

from pytest_xla_isolate import _events
from pytest_xla_isolate._devices.hosts import Host, simulate
from pytest_xla_isolate._report import policy, rules
from pytest_xla_isolate._report.attempt import Attempt
from pytest_xla_isolate._report.facts import Facts
from pytest_xla_isolate._report.verdict import Verdict
from pytest_xla_isolate._settings.options import Options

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
    assert (rules.refuse_host(host, REQUIRE) is None) == accepted


@pytest.mark.parametrize(
    ("backends", "accepted"), [(["TPU", "TPU"], True), (["TPU", "CPU"], False)]
)
def test_every_ranks_backend_must_be_the_required_one(backends, accepted):
    log = [(index, _events.Used(True, (name,), True)) for index, name in enumerate(backends)]
    attempt = policy.enforce(Attempt(None, log, Verdict(()), [], None, 0), Facts(), REQUIRE)
    assert (not attempt.verdict.causes) == accepted
