"""Rules that choose their tests as -m does."""

import pytest

MODES = pytest.mark.parametrize("mode", ["marked", "all", "imports", "shared"])


def run(suite, rules, mode, *args):
    (suite.path / "rules.toml").write_text("".join(f"[[rule]]\n{rule}\n" for rule in rules))
    registered = "markers=big\nslow"
    return suite.run("--xla-rules=rules.toml", f"--xla-isolate={mode}", "-o", registered, *args)


@MODES
def test_a_test_must_meet_marks_and_match(suite, mode):
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                if "hooked" in item.name:
                    item.add_marker("big")
        """,
        name="conftest",
    )
    suite.write("""
        @pytest.mark.big
        def test_big(): assert os.environ["A"] == "big"
        def test_hooked(): assert os.environ["A"] == "big"
        @pytest.mark.big
        class TestBig:
            @pytest.mark.slow
            def test_slow(self): assert "A" not in os.environ
            def test_named(self): assert os.environ["A"] == "named"
        def test_named_but_small(): assert "A" not in os.environ
    """)
    rules = [
        'marks = "big and not slow"\nenv = { A = "big" }',
        'marks = "big"\nmatch = "*::test_named*"\nenv = { A = "named" }',
    ]
    done = run(suite, rules, mode)
    assert (done.code, [*done.outcomes.values()]) == (0, ["passed"] * 5), done.output


@MODES
def test_a_hooks_mark_decides_which_list_of_env_holds(suite, mode):
    suite.write(
        "def pytest_collection_modifyitems(items):\n"
        "    [item.add_marker('slow') for item in items if 'hooked' in item.name]",
        name="conftest",
    )
    suite.write("""
        def test_quick(): assert os.environ["A"] in "12"
        def test_hooked(): assert os.environ["A"] == "slow"
    """)
    rules = [
        'marks = "not slow"\nenv = [{ A = "1" }, { A = "2" }]',
        'marks = "slow"\nenv = { A = "slow" }',
    ]
    names = ["test_quick[A=1]", "test_quick[A=2]", "test_hooked"]
    run(suite, rules, mode).expect(**dict.fromkeys(names, "passed"))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ('marks = "big and"', "marks = 'big and': at column 8"),
        ('marks = " "', "marks = ' ': expected an expression"),
        ('marks = ["big"]', "marks = ['big']: expected an expression"),
        ('marks = "big"\nscript = true', "script is for a whole file"),
        ('marks = "big"\nargs = []', "args is for a whole file"),
    ],
)
def test_a_bad_rule_is_a_usage_error(suite, rule, words):
    suite.write("def test_it(): pass")
    done = run(suite, ['marks = "big"', rule], "marked")
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert f"rule 2: {words}" in done.output


@pytest.mark.parametrize("mode", ["marked", "imports", "shared"])
def test_a_name_must_be_registered_or_on_a_test(suite, mode):
    suite.write("def test_it(): pass")
    suite.write("@pytest.mark.own\ndef test_other(): pass", name="test_other")
    rules = ['match = "test_other.py"\nenv = { A = "1" }', 'marks = "own or big or not sllow"']
    done = run(suite, rules, mode, "-k", "test_it")
    assert done.code == pytest.ExitCode.USAGE_ERROR
    assert done.output.count("marks names") == 1
    assert "rule 2: marks names 'sllow'" in done.output
    assert "the nearest is 'slow'" in done.output
