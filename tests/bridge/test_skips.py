"""A test that a mark skips needs no process, unless a hook would see it."""

import pytest

SKIPPED = """
    @xla_isolated
    @pytest.mark.skip(reason="not today")
    def test_it(): pass
"""
NO_SKIPS = """
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport():
        report = yield
        if report.skipped:
            report.outcome, report.longrepr = "failed", "skips are forbidden"
        return report
"""


@pytest.mark.parametrize("mode", ["marked", "imports"])
def test_a_conftest_can_make_a_skip_a_failure(suite, mode):
    suite.write(SKIPPED)
    suite.write(NO_SKIPS, name="conftest")
    suite.run(f"--xla-isolate={mode}").expect(test_it="error")


@pytest.mark.parametrize("mode", ["marked", "shared"])
def test_an_installed_plugin_can_make_a_skip_a_failure(suite, mode):
    suite.write(SKIPPED)
    (directory := suite.path / "site-packages").mkdir()
    suite.write(NO_SKIPS, name="site-packages/no_skips")
    path = f"{directory}:{suite.env.get('PYTHONPATH', '')}"
    suite.run(f"--xla-isolate={mode}", "-p", "no_skips", PYTHONPATH=path).expect(test_it="error")


@pytest.mark.parametrize("phase", ["setup", "teardown"])
def test_a_conftest_sees_the_phases_of_a_skipped_test(suite, phase):
    suite.write(SKIPPED)
    suite.write(
        f"""
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_{phase}(item): note("seen", item.name)
        """,
        name="conftest",
    )
    suite.run().expect(test_it="skipped")
    assert suite.notes("seen") == ["test_it"]


def test_a_watched_skip_needs_neither_its_devices_nor_its_fixtures(suite):
    suite.write("def pytest_runtest_teardown(): pass", name="conftest")
    suite.write("""
        pytestmark = pytest.mark.skip(reason="not today")
        @pytest.fixture(scope="module")
        @xla_prefork
        def model(): note("built")
        @xla_isolated
        def test_fixture(model): pass
        @xla_spawn(nprocs=64)
        def test_too_many(): pass
        @xla_spawn(nprocs=3)
        def test_no_mesh(): pass
    """)
    run = suite.run("--xla-simulate=v4-8")
    run.expect(test_fixture="skipped", test_too_many="skipped", test_no_mesh="skipped")
    assert all("not today" in run.text(name) for name in run.outcomes)
    assert not suite.notes("built")
