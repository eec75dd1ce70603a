"""Each way to a green run that tested nothing, with the check that catches it.

docs/ci.md has the same list.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

GOOD = "@xla_isolated\ndef test_good(): pass"
SWALLOW = "@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True"


class Way(NamedTuple):
    source: str
    check: str  # options; without them the run is green
    says: str
    options: str = ""
    conftest: str = ""
    beside: str = GOOD
    xla: bool = False


WAYS = {
    "A hook or a wrapper does not call a marked test": Way(GOOD, "", "never ran", conftest=SWALLOW),
    "A hook or a wrapper does not call an unmarked test": Way(
        "def test_it(): pass", "--xla-strict", "never ran", conftest=SWALLOW, beside=""
    ),
    "A wrapper may have run the body out of sight": Way(
        "def hand_off(): os.system('python -V')\n@xla_isolated\n@(lambda test: hand_off)\ndef test_it(): pass",
        "--xla-strict",
        "not proved to have run",
    ),
    "A skip condition holds on the TPU runner too": Way(
        "@xla_spawn(2)\ndef test_it(): pytest.skip('no TPU')", "--xla-strict", "forbids: no TPU"
    ),
    "`importorskip` drops a whole module": Way(
        "pytest.importorskip('absent')\n" + GOOD, "--xla-strict", "could not import 'absent'"
    ),
    "The selection leaves no isolated test": Way(
        "def test_plain(): pass", "--xla-strict", "no isolated test ran", "-k plain"
    ),
    "Isolation is switched off": Way(
        GOOD, "--xla-strict", "--xla-isolate=off", "--xla-isolate=off"
    ),
    "Some tests are no longer collected": Way(
        GOOD, "--xla-min-tests=3", "but 2 isolated tests ran"
    ),
    "The runner has no TPU": Way(GOOD, "--xla-require=tpu", "but the host is CPU"),
    "The marker is misspelt": Way(
        "@pytest.mark.xla_isolate\ndef test_it(): pass", "", "it is spelt xla_isolated"
    ),
    "The plugin is disabled": Way(
        "pytestmark = xla_spawn(8)\ndef test_it(): pass", "", "disabled", "-p no:pytest_xla_isolate"
    ),
    "The body sits under a guard that is false": Way(
        "@xla_isolated\ndef test_it(xla_device):\n    if xr.device_type() == 'TPU': assert False",
        "--xla-strict",
        "never used the device",
        beside="",
        xla=True,
    ),
    "A step closure, a dataset or a collective fails unseen": Way(
        "@xla_isolated\ndef test_it(xla_device): xm.add_step_closure(lambda: 1 / 0, run_async=True); torch_xla.sync()",
        "",
        "ZeroDivisionError",
        beside="",
        xla=True,
    ),
    "A hook sets exit code 0, and has not seen a crash": Way(
        "@xla_isolated\ndef test_it(): segfault()",
        "",
        "SIGSEGV",
        conftest="def pytest_sessionfinish(session): session.exitstatus = 0",
    ),
    "An excused crash ends a shared process before its teardown": Way(
        "pytestmark = xla_isolated(scope='module')\ndef test_1(): pass\n@pytest.mark.xfail(raises=ProcessCrashed)\ndef test_2(): segfault()",
        "--xla-strict",
        "no xfail mark or rerun covers this",
    ),
}


@pytest.mark.parametrize(
    "way", [pytest.param(w, id=name, marks=[pytest.mark.xla] * w.xla) for name, w in WAYS.items()]
)
def test_the_check_turns_every_view_red(suite, way):
    suite.write(way.source, xla=way.xla)
    suite.write(way.beside, name="test_beside")
    suite.write(way.conftest, name="conftest")
    if "no:" in way.options:
        del suite.env["PYTEST_ADDOPTS"]
    options = way.options.split()
    if way.check:
        assert suite.run(*options).code == 0
    run = suite.run(*options, *way.check.split())
    assert run.code == 1
    assert way.says in run.output
    assert any(
        way.says in run.text(name)
        for name, outcome in run.outcomes.items()
        if outcome in ("failed", "error")
    )


def test_the_manual_has_the_same_list():
    manual = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    table = manual.partition("|---|---|\n")[2].partition("\n\n")[0]
    assert re.findall(r"(?m)^\| (.*?) \|", table) == list(WAYS)


def test_the_summary_is_the_same_under_xdist(suite):
    suite.write("pytest.importorskip('absent')\n" + GOOD, name="test_lost")
    suite.write("pytest.importorskip('absent')", name="test_unrelated")
    suite.write("""
        @xla_spawn(2)
        def test_runs(): pass
        @pytest.mark.parametrize("i", range(2))
        @xla_isolated
        def test_skips(i): pytest.skip("no TPU")
        @pytest.mark.xfail
        @xla_isolated
        def test_xfails(): assert False
    """)
    suite.ini("xla_strict = yes\nxla_allow_skip =\n  'no TPU',\n  import .absent")
    for workers in ("-n0", "-n2"):
        run = suite.run("-p", "xdist", workers, "--xla-min-tests=2")
        assert run.code == 0
        assert (
            "xla-isolate: 2 isolated tests ran on CPU\n"
            "xla-isolate: 2 skipped\n  2: no TPU\n"
            "xla-isolate: 1 skipped at collection\n  test_lost.py: could not import 'absent'"
        ) in run.output
        assert run.properties("test_runs") == {
            "xla_host": "CPU",
            "xla_backend": "none",
            "xla_ranks": "2",
            "xla_exit_codes": "0,0",
        }
    assert suite.run("-p", "xdist", "-n2", "--xla-min-tests=3").outcomes["run"] == "failed"


def test_a_lost_module_whose_marker_has_another_name(suite):
    suite.write("tpu = xla_spawn(8)", name="marks")
    suite.write("from marks import tpu\npytest.importorskip('absent')\n@tpu\ndef test_it(): pass")
    assert "test_it.py was skipped" in suite.run("--xla-strict").text("run")


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 reports subtests")
def test_a_skipped_subtest_is_a_skip(suite):
    suite.write("""
        @xla_isolated
        def test_it(subtests):
            for reason in ("allowed", "no TPU"):
                with subtests.test(): pytest.skip(reason)
    """)
    run = suite.run("--xla-strict", "-oxla_allow_skip=allowed").expect(test_it="failed")
    assert "no TPU" in run.text("test_it")


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 reports subtests")
def test_a_subtest_that_one_rank_skips_has_not_passed(suite):
    suite.write("""
        @xla_spawn(2)
        def test_it(subtests, xla_rank):
            for rank in (0, 1):
                with subtests.test(rank=rank):
                    if rank == xla_rank: pytest.skip("not here")
    """)
    run = suite.run("-v")
    assert run.code == 0
    assert "SUBSKIPPED(rank=1)" in run.output
    assert "SUBPASSED" not in run.output


QUARANTINE = """
    failed = set()
    def pytest_runtest_makereport(item, call):
        if call.excinfo: failed.add(item.name)
    def pytest_sessionfinish(session):
        if failed <= {"test_known"}: session.exitstatus = 0
"""


@pytest.mark.parametrize(
    ("body", "args", "code"),
    [
        ("pass", [], 0),
        ("segfault()", ["--xla-isolate=shared"], 1),
        ("segfault()", ["-pxdist", "-n1"], 1),
        ("pass", ["--xla-min-tests=3"], 1),
    ],
)
def test_a_hook_excuses_only_the_failures_that_it_can_see(suite, body, args, code):
    suite.write(QUARANTINE, name="conftest")
    suite.write(f"""
        @xla_spawn(2)
        def test_known(xla_rank): assert xla_rank
        @xla_isolated
        def test_other(): {body}
    """)
    run = suite.run(*args)
    assert run.outcomes["test_known"] == "failed"
    assert run.code == run.output.count("a hook chose exit code 0") == code, run.output


@pytest.mark.parametrize("mode", ["imports", "shared"])
def test_a_hook_does_not_excuse_a_crash_at_import(suite, mode):
    suite.write(QUARANTINE, name="conftest")
    suite.write("import nothing", name="test_a")
    suite.write("segfault()")
    run = suite.run(f"--xla-isolate={mode}")
    assert run.code == 1, run.output
    assert "but it is 1: test_it.py failed" in run.output


def test_a_registered_marker_is_no_misspelling(suite):
    suite.ini("markers = xla_spawned: ours")
    suite.write("@pytest.mark.xla_spawned\n@pytest.mark.isolated\ndef test_it(): pass")
    suite.run().expect(test_it="passed")


@pytest.mark.xla
def test_what_counts_as_using_the_device(suite):
    suite.write(
        """
        import torch_xla.debug.metrics as met
        pytestmark = xla_isolated
        def work(*_): assert torch.ones(2, device=torch_xla.device()).sum().item() == 2
        def rest(*_): torch_xla.device()
        def test_resets_metrics(): work(); met.clear_all()
        def test_does_not_wait(): kept = torch.ones(2, device="xla") + 1; torch_xla.sync()
        def test_spawned(): torch_xla.launch(work)
        def test_forked(): torch_xla.launch(work, start_method="fork")
        def test_script(): subprocess.run([sys.executable, "-c", ""])
        @xla_isolated(idle_ok=True)
        def test_meant_to_rest(): pass
        def test_idle_workers(): torch_xla.launch(rest, start_method="fork")
        def test_idle_tracing(): torch.ones(2, device="xla") + 1
        """,
        xla=True,
    )
    run = suite.run("--xla-strict")
    failed = [name for name, outcome in run.outcomes.items() if outcome != "passed"]
    assert failed == ["test_idle_workers", "test_idle_tracing"]
    assert run.properties("test_spawned")["xla_backend"] == "CPU"
    assert run.properties("test_meant_to_rest")["xla_backend"] == "none"
