"""Collectives between CPU ranks, on the real torch_xla. An import is slow, so runs are shared.

The suites are files under `collectives/`. Each test here reads the outcomes of one of them.
"""

import re
import shutil
from pathlib import Path

import pytest

from tests.harness import Suite

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("collectives")]

SUITES = Path(__file__).with_name("collectives")
IN_BOTH_MODES = ["values", "training", "refusals", "launching", "programs"]


def run_suites(factory, names, *args):
    with Suite(factory.mktemp("collectives")) as suite:
        for name in names:
            shutil.copy(SUITES / f"{name}.py", suite.path / f"test_{name}.py")
        run = suite.run("--xla-timeout=240", *args)
        run.programs = [suite.notes(f"programs-{rank}") for rank in range(4)]
        run.own, run.ranks = suite.notes("own"), suite.notes("ranks")
        return run


@pytest.fixture(scope="module")
def eager(tmp_path_factory, pytestconfig):
    # The random programs compare its values with those that the random cases check.
    left_out = "test_random_cases"
    if not pytestconfig.getoption("slow"):  # these start interpreters
        left_out += " or test_new_interpreters or test_without_the_numeric_token"
    args = "--xla-collectives=eager", "-k", f"not ({left_out})"
    return run_suites(tmp_path_factory, [*IN_BOTH_MODES, "failures"], *args)


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    return run_suites(tmp_path_factory, [*IN_BOTH_MODES, "failures"])


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return run_suites(tmp_path_factory, ["graphs", "libraries", "oracle"], "--xla-collectives=lazy")


@pytest.fixture(params=["lazy", "eager"])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", IN_BOTH_MODES)
def test_suite_passes(run, name):
    names = [c.get("name") for c in run.cases if c.get("classname") == f"test_{name}"]
    assert names, run.output
    assert not {name: run.text(name) for name in names if run.outcomes[name] != "passed"}


def test_random_programs_give_the_same_values_in_both_modes(lazy, eager):
    assert all(lazy.programs)
    assert lazy.programs == eager.programs


def test_compiles_and_nans_are_those_of_torch_xlas_own_collectives(graphs):
    assert "nan" in str(graphs.own), graphs.output
    assert graphs.ranks == graphs.own


def test_what_runs_in_a_graph(graphs):
    assert graphs.outcomes, graphs.output
    outcomes = {name: "failed" if "fails" in name else "passed" for name in graphs.outcomes}
    graphs.expect(**outcomes | {"test_a_shared_process[skips]": "skipped"})


@pytest.mark.parametrize(
    "name",
    [
        "test_fails_with_a_read_on_one_rank[1]",
        "test_fails_with_a_read_on_one_rank[3]",
        "test_fails_with_a_last_read_on_one_rank",
        "test_fails_in_its_own_launch",
    ],
)
def test_a_read_on_one_rank_is_named(graphs, name):
    text = graphs.text(name)
    assert re.search(r"at test_graphs.py:\d+: return xm.all_reduce", text)
    assert re.search(r"by test_graphs.py:\d+: print\(loss.item\(\)\)", text)
    assert "a read that not every rank makes" in text


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("test_fails_an_assert_on_one_rank", "rank 1: failed during call: AssertionError"),
        ("test_fails_an_assert_before_the_graph_has_run", "rank 1: failed during call: Assert"),
        ("test_fails_with_a_crash_beside_a_graph", "rank 1: SIGSEGV"),
        ("test_fails_with_a_hang_beside_a_graph", "rank 0: timed out"),
        ("test_fails_though_the_error_is_caught", "rank .: failed during call: CollectiveError"),
    ],
)
def test_the_first_cause_beside_a_graph(graphs, name, start):
    assert re.match(start, graphs.text(name))


ONE_RANK_READS = """
    @xla_spawn({})
    def test_it(xla_rank, xla_device):
        for step in range(3):
            loss = xm.all_reduce("sum", torch.ones(1).to(xla_device))
            if xla_rank == 0 and os.environ.get("READ"):
                loss.item()
            torch_xla.sync()
            assert loss.item() == xr.world_size()
"""


def test_two_devices_in_a_process(suite):
    reads = ONE_RANK_READS.format("8, env={'READ': 1}").replace("test_it", "test_reads")
    suite.write(ONE_RANK_READS.format(8), reads, xla=True)
    run = suite.run("--xla-simulate=v3-8").expect(test_it="passed", test_reads="failed")
    assert "loss.item()" in run.text("test_reads")


def test_an_untested_release_falls_back_and_says_so(suite):
    suite.write("torch_xla.__version__ = '2.99.0'", name="newer", xla=True)
    suite.ini("addopts = -p newer")  # a plugin, so that it comes before the preloaded libraries
    suite.write(ONE_RANK_READS.format(2), xla=True)
    run = suite.run(READ="1").expect(test_it="passed")
    assert "ran their collectives eagerly, and may miss a hang: torch_xla 2.99.0" in run.output
    run = suite.run("--xla-collectives=lazy").expect(test_it="failed")
    assert "--xla-collectives=lazy, but torch_xla 2.99.0" in run.text("test_it")


def test_a_mismatch_shows_each_ranks_call_and_line(run):
    text = run.text("test_mismatch")
    assert "rank 0: all_reduce(float32[2], reduce=sum, scale=1.0)" in text
    assert 'xm.all_reduce("sum", value)' in text
    assert "rank 1: collective_permute(float32[2], pairs=[(0, 1), (1, 0)])" in text
    assert "test_failures.py:" in text


def test_a_deserter_is_named(run):
    text = run.text("test_deserter")
    assert "rank 1 finished its test, but rank 0 needs it for all_reduce(float32[2]" in text
    assert "test_failures.py:" in text


def test_a_rank_that_waits_in_a_backward_pass_is_released(run):
    assert "the real" + " cause" in run.text("test_failure_during_backward")


def test_starting_is_silent(run):
    assert run.outcomes["test_silence"] == "passed"
    for noise in ("Overriding a previously registered kernel", "Warning only once"):
        assert noise not in run.output + run.text("test_mismatch")


def test_one_step_more_is_said_once_and_briefly(run):
    first, at, *runs, cause, last = filter(None, run.text("test_one_step_more").splitlines())
    assert all(line.startswith("  run by test_failures.py") for line in runs)
    assert first.startswith("rank 1: failed during call: RankLeft: rank 0 finished its test, but")
    assert re.fullmatch(r"  at test_failures.py:\d+: xm.optimizer_step\(.*", at)
    assert "an uneven number of batches, or a call under `if rank == 0`" in cause
    assert last == "Passed: rank 0."


def test_one_step_more_before_a_rendezvous_gets_the_hint(run):
    text = run.text("test_one_step_more_before_a_rendezvous")
    assert "rank 0: rendezvous" in text
    assert "an uneven number of batches" in text


def test_a_permute_needs_every_rank_that_it_names(run):
    assert re.search(
        r"rank [23] finished .* needs it for collective_permute", run.text("test_a_skipped_permute")
    )


def test_a_secondary_failure_of_an_expected_one_stops_nobody(run):
    text = run.text("test_fails_after_a_peer_was_released")
    assert text.startswith("rank 2: failed during call: KeyError")
