"""Tests that the process which collects the run does not have, or does not select."""

import pytest

SHARED = "--xla-isolate=shared"
UNSEEN = "these tests exist only under their env, so they were never collected:\n"


def run(suite, rule, *args):
    (suite.path / "rules.toml").write_text(f"[[rule]]\n{rule}\n")
    return suite.run(SHARED, "--xla-rules=rules.toml", "-o", "markers=big", *args)


@pytest.mark.parametrize("has_a_sibling", [True, False])
@pytest.mark.parametrize("mark", ["pytest.mark.big", "xla_isolated(env={'A': '1'})"])
def test_one_that_exists_only_under_its_env_is_named(suite, mark, has_a_sibling):
    suite.write(f"""
        def test_plain(): pass
        if {has_a_sibling}:
            @{mark}
            def test_sibling(): pass
        if "A" in os.environ:
            @{mark}
            def test_hidden(): pass
    """)
    done = run(suite, 'marks = "big"\nenv = { A = "1" }')
    assert [*done.outcomes.values()].count("passed") == 1 + has_a_sibling, done.output
    assert done.code == 1
    assert f"{UNSEEN}  test_it.py::test_hidden\n" in done.output


def test_cases_that_an_env_draws_run_in_the_place_of_the_listed_ones(suite):
    for name in ("test_it", "test_other"):  # whose functions have the same name
        suite.write(
            """
            @pytest.mark.big
            @pytest.mark.parametrize("n", [os.urandom(4).hex() for _ in range(2)])
            def test_drawn(n): note("ran", n, os.environ["A"])
            """,
            name=name,
        )
    done = run(suite, 'marks = "big"\nenv = { A = "1" }')
    assert (done.code, len({*suite.notes("ran")})) == (0, 4), done.output


def test_one_that_a_hook_selects_only_with_its_devices_runs(suite):
    suite.write(
        """
        def pytest_collection_modifyitems(config, items):
            note("collected", os.getpid())
            if os.environ.get("JAX_NUM_CPU_DEVICES") != "4":
                big = [item for item in items if item.get_closest_marker("big")]
                config.hook.pytest_deselected(items=big)
                items[:] = [item for item in items if item not in big]
        """,
        name="conftest",
    )
    suite.write("""
        def test_small(): pass
        @pytest.mark.big
        def test_big(): assert os.environ["JAX_NUM_CPU_DEVICES"] == "4"
    """)
    done = run(suite, 'marks = "big"\ndevices = 4').expect(test_small="passed", test_big="passed")
    assert "deselected" not in done.output.splitlines()[-1]


def test_what_pytests_options_leave_out_is_not_collected_again(suite):
    suite.write("""
        note("imported", os.getpid())
        def test_small(): pass
        @pytest.mark.big
        def test_big(): pass
    """)
    run(suite, 'marks = "big"\ndevices = 4', "-m", "not big").expect(test_small="passed")
    assert len(suite.notes("imported")) == 1
