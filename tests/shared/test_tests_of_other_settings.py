"""Tests that only a process with their own ``devices`` or ``env`` has: they run, or are named."""

import pytest

SHARED = "--xla-isolate=shared"
COUNT = 'COUNT = int(os.environ.get("JAX_NUM_CPU_DEVICES", 1))'


def run(suite, rules, *args):
    (suite.path / "rules.toml").write_text("".join(f"[[rule]]\n{rule}\n" for rule in rules))
    return suite.run(SHARED, "--xla-rules=rules.toml", "-o", "markers=big", *args)


def test_one_that_exists_only_with_its_devices_is_named(suite):
    for name, mark in (("test_ruled", "pytest.mark.big"), ("test_own", "xla_isolated(devices=4)")):
        source = f"""
            @{mark}
            @pytest.mark.parametrize("n", [COUNT, os.urandom(4).hex()])
            def test_sibling(n): assert n != 1
            if COUNT == 4:
                @{mark}
                def test_hidden(): pass
        """
        suite.write(COUNT, source, name=name)
    done = run(suite, ['marks = "big"\ndevices = 4'])
    assert [name for name, how in done.outcomes.items() if how != "passed"] == ["run"], done.output
    named = {line.strip() for line in done.text("run").splitlines() if "::" in line}
    assert named == {"test_ruled.py::test_hidden", "test_own.py::test_hidden"}


def test_one_whose_devices_no_visible_test_has_runs(suite):
    suite.write(
        COUNT,
        """
        def test_plain(): pass
        if COUNT == 2:
            @xla_isolated(devices=2)
            def test_two(): assert False
        if COUNT == 3:
            @pytest.mark.big
            def test_three(): assert False
        """,
    )
    suite.write(COUNT, "if COUNT == 4:\n def test_four(): assert False", name="test_whole")
    done = run(suite, ['marks = "big"\ndevices = 3', 'match = "test_whole.py"\ndevices = 4'])
    done.expect(test_plain="passed", test_two="failed", test_three="failed", test_four="failed")


@pytest.mark.parametrize("mode", ["marked", "imports", "shared"])
def test_one_that_is_hidden_and_computes_its_env_is_named(suite, mode):
    suite.write("""
        def make(name): return {name: "1"}
        def test_plain(): pass
        if True:
            @xla_isolated(env=make("B"))
            def test_visible(): pass
        if False:
            @xla_isolated(env=make("B"))
            def test_absent_under_a_known_env(): pass
        if "A" in os.environ:
            @xla_isolated(env=make("A"))
            def test_hidden(): pass
    """)
    done = suite.run(f"--xla-isolate={mode}")
    done.expect(test_plain="passed", test_visible="passed", run="failed")
    assert "test_it.py::test_hidden could not be collected" in done.text("run")
    assert "test_absent" not in done.text("run")


def test_files_whose_tests_have_equal_ids_both_run(suite):
    """Outside the root directory, an id says nothing of its file."""
    for name, value in (("a", True), ("b", False)):
        (suite.path / name).mkdir()
        suite.write(f"def test_it(): assert {value}", name=f"{name}/test_{name}")
    (suite.path / "root").mkdir()
    rules = ['match = "b"\nenv = { A = "1" }']
    done = run(suite, rules, "--rootdir=root", "a/test_a.py", "b/test_b.py")
    assert (done.code, len(done.cases)) == (1, 2), done.output


def test_a_rule_for_all_with_more_devices_than_the_host_has_skips_them(suite):
    suite.write("def test_it(): pass")
    run(suite, ['match = "*"\ndevices = 8'], "--xla-simulate=v4-8").expect(test_it="skipped")


def test_a_file_that_breaks_only_with_its_devices_is_an_error(suite):
    suite.write("def test_plain(): pass")
    suite.write(COUNT, "assert COUNT != 4, 'broken with four'", name="test_whole")
    done = run(suite, ['match = "test_whole.py"\ndevices = 4'])
    assert done.code == pytest.ExitCode.INTERRUPTED, done.output
    assert "broken with four" in done.output
