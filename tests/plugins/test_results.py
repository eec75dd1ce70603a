"""pytest-benchmark and allure write one true result for each test."""

import json

import pytest

from tests.harness import slow
from tests.plugins.popular import allure_results

pytestmark = pytest.mark.plugins

MODES = [
    "--xla-isolate=all",
    "--xla-isolate=imports",
    "--xla-isolate=shared",
    slow("--xla-start=fresh"),
]
# The clock is the test's own, so nothing depends on the machine's speed.
BENCHMARKS = """
now = 0
def clock():
    global now
    now += int(os.environ["COST"])
    return now

@xla_isolated
@pytest.mark.benchmark(timer=clock, group="steps")
@pytest.mark.parametrize("size", [1, range(2), object()], ids="abc")
def test_step(benchmark, size):
    benchmark.extra_info["chip"] = "v4"
    benchmark.pedantic(int, rounds=3)
"""


@pytest.mark.parametrize("mode", MODES)
def test_benchmarks_are_saved_and_compared(suite, mode):
    suite.write(BENCHMARKS)
    suite.write("def pytest_benchmark_generate_machine_info(): return {}", name="conftest")
    run = suite.run(
        "-pbenchmark", mode, "--benchmark-save=base", "--benchmark-json=out.json", COST="1"
    )
    assert run.code == 0, run.output
    [saved] = suite.path.glob(".benchmarks/*/*.json")
    for file in (saved, suite.path / "out.json"):
        found = json.loads(file.read_text())["benchmarks"]
        assert [(b["name"], b["group"], b["extra_info"], b["stats"]["mean"]) for b in found] == [
            (f"test_step[{name}]", "steps", {"chip": "v4"}, 1) for name in "abc"
        ]
    compare = ["-pbenchmark", mode, "--benchmark-compare", "--benchmark-compare-fail=mean:50%"]
    assert suite.run(*compare, COST="1").code == 0
    slower = suite.run(*compare, COST="50")
    assert slower.code == 1
    assert "Performance has regressed" in slower.output


@pytest.mark.parametrize("mode", MODES[:3])
def test_allure_has_one_result_for_each_test(suite, mode):
    suite.write("""
        def test_passes(): pass
        def test_fails(): assert 0
        @pytest.mark.skip
        def test_skipped(): pass
        def test_crashes(): segfault()
        @xla_isolated
        def test_crashes_at_exit(): atexit.register(os.abort)
        @xla_isolated(timeout=1)
        def test_hangs(): hang()
        @xla_spawn(2)
        def test_ranks(): pass
        @xla_spawn(2)
        def test_one_rank_fails(xla_rank): assert xla_rank == 0
        @xla_isolated(exitcode=3)
        def test_exits(): os._exit(3)
    """)
    suite.run("-pallure_pytest", "--alluredir=allure", mode)
    assert [result[:2] for result in allure_results(suite.path)] == [
        ("test_crashes", "broken"),
        ("test_crashes_at_exit", "broken"),
        ("test_exits", "passed"),
        ("test_fails", "failed"),
        ("test_hangs", "broken"),
        ("test_one_rank_fails", "failed"),
        ("test_passes", "passed"),
        ("test_ranks", "passed"),
        ("test_skipped", "skipped"),
    ]
