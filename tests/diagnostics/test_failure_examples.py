"""Each report from examples/failures/test_causes.py names its cause in its first ten lines."""

import re
import shutil
from pathlib import Path

import pytest

from tests.harness import Suite

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("failure_examples")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "failures" / "test_causes.py"
OPENMP = "Likely cause: OpenMP was used before a fork"
# A report's first line, and what the nine after it must hold.
REPORTS = {
    "test_crash_in_openmp": (r"rank 1\b.*SIGSEGV during call", [OPENMP, "in test_crash_in_openmp"]),
    "test_broken_process_pool": (
        "SIGSEGV in a process that the test started",
        ["in reduce_gradients"],
    ),
    "test_hang_above_32768_rows": ("timed out after 3 s during call", [OPENMP]),
    "test_each_rank_loads_its_own_copy": (
        "out of memory during call: over the memory_limit of 200 MB",
        [r"Peak memory added: rank 0\b.* \d+ MB; rank 1\b.* \d+ MB"],
    ),
    "test_stale_memory_handle": (
        ".*XRT memory handle not found",
        ["1-core and 8-core work shared a process", "@xla_isolated for the 1-core test"],
    ),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Suite(tmp_path_factory.mktemp("failures")) as suite:
        shutil.copy(EXAMPLE, suite.path)
        return suite.run().expect(**dict.fromkeys(REPORTS, "failed"))


@pytest.mark.parametrize("name", REPORTS)
def test_the_cause_is_in_the_first_ten_lines(run, name):
    headline, patterns = REPORTS[name]
    first, *rest = run.text(name).splitlines()
    assert re.match(headline, first), run.text(name)
    for pattern in patterns:
        assert re.search(pattern, "\n".join(rest[:9])), run.text(name)


def test_the_broken_pool_is_a_knock_on(run):
    assert re.search("BrokenProcessPool.*a knock-on", run.text("test_broken_process_pool"))


def test_the_hang_shows_where_the_test_and_its_worker_wait(run):
    own, _, worker = run.text("test_hang_above_32768_rows").partition("A process that it started")
    assert "worker.join()" in own
    assert "in normalize" in worker
