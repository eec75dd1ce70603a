"""The baseline: its format, its file, and how tests are held to it."""

import re
import signal

import pytest

from pytest_xla_isolate import xla_budget
from pytest_xla_isolate._model import baseline
from pytest_xla_isolate._model.costs import Costs

# Format 1. Never change this text.
FORMAT_1 = """\
{
  "format": 1,
  "records": {
    "CPU jax 0.8.1": {
      "test_a.py::test_jit": {"compiles": 2, "graphs": null, "transfers": null, "fallbacks": null}
    },
    "TPU torch_xla 2.9.0": {
      "test_b.py::test_step[\\u00e9\\"]": {"compiles": 1, "graphs": 4, "transfers": 0, "fallbacks": 0},
      "test_c.py::test_step": {"compiles": 3, "graphs": 5, "transfers": 7, "fallbacks": 9}
    }
  }
}
"""
RECORDS = {
    "TPU torch_xla 2.9.0": {
        "test_c.py::test_step": Costs(3, 5, 7, 9, None),
        'test_b.py::test_step[\xe9"]': Costs(1, 4, 0, 0, None),
    },
    "CPU jax 0.8.1": {"test_a.py::test_jit": Costs(2, None, None, None, None)},
}
UPDATE = "--xla-baseline=costs.json", "--xla-baseline-update"


def test_format_1():
    assert baseline.parse(FORMAT_1) == RECORDS
    assert baseline.dump(RECORDS) == FORMAT_1.replace('"format": 1', '"format": 2')
    assert baseline.parse(baseline.dump({})) == {}


def test_only_a_record_with_traces_limits_them():
    old = baseline.parse(FORMAT_1)["TPU torch_xla 2.9.0"]["test_c.py::test_step"]
    assert baseline.exceeded(Costs(4, 5, 7, 9, traces=8), old) == ["compiles"]
    new = baseline.parse(baseline.dump({"CPU": {"test": Costs(traces=7)}}))["CPU"]["test"]
    assert baseline.exceeded(Costs(traces=8), new) == ["traces"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        (FORMAT_1[:90], "it is damaged"),
        (FORMAT_1.replace('"graphs": 4', '"graphs": -4'), "needs a count"),
        (FORMAT_1.replace('    "TPU', '<<<<<<< HEAD\n    "TPU'), "merge conflict at line 7"),
        ('{"format": 3}', "format 3 is newer"),
        ("[]", "it is damaged"),
    ],
    ids=["missing", "cut", "negative", "conflict", "newer", "list"],
)
def test_a_bad_file_is_a_usage_error_and_is_left_alone(suite, text, cause):
    suite.write("def test_it(): pass")
    path = suite.path / "costs.json"
    if text:
        path.write_text(text)
    run = suite.run(*UPDATE[: 2 if text else 1])
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert cause in run.output
    assert path.read_text() == text if text else not path.exists()


def test_a_killed_update_loses_nothing(suite):
    suite.write("@xla_isolated\ndef test_it(): note('began'); hang()")
    (suite.path / "costs.json").write_text(FORMAT_1)
    run = suite.start(*UPDATE)
    suite.await_note("began")
    run.process.send_signal(signal.SIGKILL)
    run.wait()
    assert (suite.path / "costs.json").read_text() == FORMAT_1


def test_no_record_is_passed_over_in_silence(suite):
    suite.write("""
        import multiprocessing
        def work(): note("up"); hang()
        @xla_isolated
        def test_killed_worker():
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start(); await_note("up"); worker.kill(); worker.join()
        def test_plain(): pass
    """)
    tests = {f"test_it.py::test_{name}": Costs(1) for name in ("killed_worker", "plain")}
    (suite.path / "costs.json").write_text(baseline.dump({"CPU torch_xla 2.9.0": tests}))
    run = suite.run(UPDATE[0]).expect(test_killed_worker="failed", test_plain="passed")
    assert run.text("test_killed_worker").startswith("an unknown number of compiles")
    assert "since they are not isolated\n  test_it.py::test_plain" in run.output


def test_bad_budgets():
    with pytest.raises(ValueError, match=r"xla_budget\(compiles=-1\)"):
        xla_budget(compiles=-1)
    with pytest.raises(TypeError, match="only a plain function"):
        xla_budget()(lambda: (yield))


@pytest.mark.xla
def test_tests_are_held_to_their_records(suite):
    suite.write(
        """
        def steps(count):
            for n in range(count):
                total = torch.ones(n + 1).to("xla").sin()
                torch_xla.sync()
        pytestmark = xla_isolated
        @pytest.mark.xdist_group("a")
        def test_grows(): steps(2 + int(os.environ["LATER"]))
        def test_shrinks(): steps(2 - int(os.environ["LATER"]))
        def test_mended(): steps(1); assert os.environ["LATER"] == "1"
        @xla_isolated(scope="module")
        def test_shared(): steps(1)
        @xla_spawn(2)
        def test_ranks(xla_rank): steps(2 + xla_rank * int(os.environ["LATER"]))
        def work(rank): steps(2 + rank * int(os.environ["LATER"]))
        @xla_isolated(devices=2)
        def test_workers(): torch_xla.launch(work, start_method="fork")
        """,
        xla=True,
    )
    path = suite.path / "costs.json"
    path.write_text(FORMAT_1)
    suite.run(*UPDATE, "-p", "xdist", "-n2", "--dist=loadgroup", LATER="0")
    records = baseline.parse(text := path.read_text())
    [runtime] = records.keys() - RECORDS.keys()
    assert runtime.startswith("CPU torch_xla 2.")
    names = "grows", "shrinks", "ranks", "workers"
    new = {f"test_it.py::test_{name}": Costs(2, 2, 0, 0) for name in names}
    assert records == RECORDS | {runtime: new}
    run = suite.run(UPDATE[0], LATER="1")
    run.expect(
        test_grows="failed",
        test_shrinks="passed",
        test_mended="passed",
        test_shared="passed",
        test_ranks="failed",
        test_workers="failed",
    )
    for name in ("test_ranks", "test_workers"):
        assert run.text(name).startswith("3 compiles, but costs.json records 2 (3 on rank 1)\n")
    assert run.text("test_grows").startswith("3 compiles, but costs.json records 2\n3 graphs")
    assert f"adds them)\n  test_it.py::test_mended ({runtime})\nxla" in run.output
    assert "test_it.py::test_shrinks: compiles 2 -> 1, graphs 2 -> 1" in run.output
    assert path.read_text() == text


def test_a_hard_exit_does_not_escape_its_record(suite):
    suite.write("@xla_isolated(exitcode=0)\ndef test_it(): os._exit(0)")
    run = suite.run(*UPDATE).expect(test_it="passed")
    assert "test_it has unknown counts" in run.output
    records = {"CPU torch_xla 2.9.0": {"test_it.py::test_it": Costs(1)}}
    (suite.path / "costs.json").write_text(baseline.dump(records))
    run = suite.run(UPDATE[0]).expect(test_it="failed")
    assert run.text("test_it").startswith("an unknown number of compiles")


def test_an_update_removes_the_record_of_a_test_with_unknown_counts(suite):
    suite.write("@xla_isolated(exitcode=0)\ndef test_it(): os._exit(0)")
    path, table = suite.path / "costs.json", {"test_it.py::test_it": Costs(1)}
    elsewhere = {"TPU torch_xla 2.9.0": table}
    path.write_text(baseline.dump(elsewhere | {"CPU torch_xla 2.9.0": table}))
    assert "and removed 1" in suite.run(*UPDATE).expect(test_it="passed").output
    assert baseline.parse(path.read_text()) == elsewhere
    assert "without a record" not in suite.run(UPDATE[0]).expect(test_it="passed").output


@pytest.mark.jax
def test_null_lifts_no_limit(suite):
    suite.write("""
        import jax, numpy as np
        @xla_isolated
        def test_it():
            for size in (1, 2, 3): jax.jit(lambda x: x + 1)(np.ones(size))
    """)
    path = suite.path / "costs.json"
    suite.run(*UPDATE, JAX_PLATFORMS="cpu").expect(test_it="passed")
    recorded = path.read_text()
    assert (
        "cheaper" not in suite.run(UPDATE[0], JAX_PLATFORMS="cpu").expect(test_it="passed").output
    )
    path.write_text(recorded.replace('"compiles": 3', '"compiles": null'))
    run = suite.run(UPDATE[0], JAX_PLATFORMS="cpu").expect(test_it="failed")
    assert run.text("test_it").startswith("3 compiles, but costs.json records null")
    assert "cheaper" not in run.output
    suite.run(*UPDATE, JAX_PLATFORMS="cpu").expect(test_it="passed")
    assert path.read_text() == recorded


def test_a_pool_is_counted_always_or_never(suite):
    suite.write("""
        import multiprocessing
        @xla_isolated
        @pytest.mark.parametrize("n", range(8))
        @pytest.mark.parametrize("ending", ["joined", "terminated"])
        def test_it(ending, n):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply(abs, [-1]) == 1
                if ending == "joined": pool.close(); pool.join()
    """)
    output = suite.run(*UPDATE).output
    assert re.findall(r"\[(\w+)-\d] has unknown counts", output) == ["terminated"] * 8
