"""Rules, scripts and lists of environments."""

import textwrap

import pytest

MODES = pytest.mark.parametrize("mode", ["--xla-isolate=marked", "--xla-isolate=imports"])


def rules(suite, text, name="rules.toml"):
    (suite.path / name).parent.mkdir(exist_ok=True)
    (suite.path / name).write_text(textwrap.dedent(text))
    return f"--xla-rules={name}"


@MODES
def test_markers_win_and_then_the_last_rule(suite, mode):
    suite.write("""
        def test_first(): assert (os.environ["A"], os.environ.get("GONE")) == ("first", None)
        def test_last(): assert os.environ["A"] == "last"
        @xla_isolated(env={"A": "own"})
        def test_own(): assert os.environ["A"] == "own"
        @pytest.mark.parametrize("n", [1, 2])
        def test_ranks(n, xla_world_size): assert xla_world_size == n
    """)
    option = rules(
        suite,
        """
        [[rule]]
        match = "../test_it.py"
        env = { A = "first", GONE = false }
        [[rule]]
        match = ["../*::test_last", "../test_?t.py::test_own"]
        env = { A = "last" }
        [[rule]]
        match = "../test_it.py::test_ranks[2]"
        nprocs = 2
        """,
        name="ci/rules.toml",
    )
    run = suite.run(option, mode, GONE="1")
    assert (run.code, len(run.cases)) == (0, 5), run.output


@MODES
def test_a_list_makes_one_test_for_each_environment(suite, mode):
    suite.write("""
        from absl.testing import parameterized
        MODE = os.environ.get("MODE")
        note("import", MODE)
        class Case(parameterized.TestCase):
            @parameterized.parameters([1])
            def test_case(self, _): self.assertNotEqual(MODE, "bad")
        @xla_spawn([1], env=[{"A": 1, "B": None}])
        def test_marked(request): assert request.node.name == "test_marked[nprocs1-A=1,B=unset]"
    """)
    option = rules(suite, '[[rule]]\nmatch = "test_it.py"\nenv = [{}, {MODE = "bad"}]')
    suite.run(option, mode).expect(
        **{
            "test_case0[default]": "passed",
            "test_case0[MODE=bad]": "failed",
            "test_marked[nprocs1-A=1,B=unset]": "passed",
        }
    )
    selected = suite.run(option, mode, "test_it.py::Case::test_case0[MODE=bad]")
    selected.expect(**{"test_case0[MODE=bad]": "failed"})


@MODES
def test_one_server_and_one_shared_process_for_each_environment(suite, mode):
    suite.write("note('start', os.environ.get('N'))", name="conftest")
    for name in "ab":
        suite.write(
            "def test_1(): note('pid', os.getpid())\ndef test_2(): note('pid', os.getpid())",
            name=f"test_{name}",
        )
    envs = ", ".join(f"{{N = {n}}}" for n in range(6))
    run = suite.run(rules(suite, f'[[rule]]\nmatch = "."\nscope = "module"\nenv = [{envs}]'), mode)
    assert (run.code, len(run.cases), len(set(suite.notes("pid")))) == (0, 24, 12)
    assert suite.notes("start") == ["None", *"012345"]


def test_environments_give_way_when_memory_is_short(suite):
    short = "from pytest_xla_isolate._controller import layers; layers._LEAST_SPARE = 2**60"
    suite.write(short, "note('start', os.environ.get('N'))", name="conftest")
    suite.write("def test_it(): pass")
    option = rules(suite, '[[rule]]\nmatch = "*"\nenv = [{N = 0}, {N = 1}]')
    run = suite.run(option, "--xla-isolate=imports")
    assert (run.code, suite.notes("start")) == (0, ["None", *"0101"])
    assert "memory was short" in run.output


def test_each_environment_has_the_tests_that_it_defines(suite):
    suite.write("""
        MODE = os.environ.get("MODE")
        if MODE == "absent": pytest.skip("not here", allow_module_level=True)
        @pytest.mark.skipif(MODE == "more", reason="odd")
        def test_always(): pass
        if MODE == "more":
            def test_more(): assert False
    """)
    option = rules(suite, '[[rule]]\nmatch = "*"\nenv = [{MODE = "more"}, {}, {MODE = "absent"}]')
    run = suite.run(option, "--xla-isolate=imports").expect(
        **{
            "test_always[MODE=more]": "skipped",
            "test_always[default]": "passed",
            "test_always[MODE=absent]": "skipped",
            "test_more[MODE=more]": "failed",
            "test_more[MODE=absent]": "skipped",
        }
    )
    assert "not here" in run.text("test_always[MODE=absent]")


def test_each_environment_has_its_own_module_marks(suite):
    suite.ini("markers = slow")
    suite.write("""
        pytestmark = xla_isolated(timeout=1) if "A" in os.environ else pytest.mark.slow
        class TestIt:
            def test_it(self): hang()
    """)
    option = rules(suite, '[[rule]]\nmatch = "*"\nenv = [{}, {A = 1}]')
    run = suite.run(option, "--xla-isolate=imports", "-m", "not slow")
    assert "timed out after 1 s" in run.expect(**{"test_it[A=1]": "failed"}).text("test_it[A=1]")


def test_an_import_that_fails_under_one_environment_names_it(suite):
    suite.write("'BAD' in os.environ and segfault()\ndef test_it(): pass")
    option = rules(suite, '[[rule]]\nmatch = "*"\nenv = [{}, {BAD = 1}]')
    run = suite.run(option, "--xla-isolate=imports")
    assert run.code == pytest.ExitCode.INTERRUPTED
    assert "importing test_it.py under [BAD=1]" in run.output


def test_with_args_a_module_is_imported_as_a_program_is_started(suite):
    (suite.path / "package").mkdir()
    for name in ("__init__", "beside"):
        (suite.path / f"package/{name}.py").touch()
    suite.write(
        """
        from absl import flags
        from absl.testing import absltest
        SIZE = flags.DEFINE_integer("size", 0, "")
        class Case(absltest.TestCase):
            def test_it(self):
                import beside
                assert (sys.argv, SIZE.value) == (["package/test_it.py", "--size=3"], 3)
                self.create_tempdir()
        """,
        name="package/test_it",
    )
    option = rules(suite, '[[rule]]\nmatch = "package"\nargs = ["--size=3"]')
    suite.run(option, "--xla-isolate=imports").expect(test_it="passed")
    assert "--xla-isolate=shared" in suite.run(option).expect(test_it="error").text("test_it")


CASE = "import unittest\nclass Case(unittest.TestCase):\n  {}\nunittest.main()"
SCRIPTS = {
    "returns.py": (
        "import beside, os, sys\nassert __name__ == '__main__' and sys.modules[__name__].__file__ == __file__\n"
        "assert sys.argv == ['tools/returns.py', '--n', '1 2'] and sys.path[0] == os.path.dirname(__file__)",
        "passed",
    ),
    "no-suffix": ("raise SystemExit", "passed"),
    "leaves.py": ("import os; os._exit(0)", "passed"),
    "spawns.py": (
        "import multiprocessing as mp\ndef one(): return 1\nif __name__ == '__main__':\n"
        "  with mp.get_context('spawn').Pool(1) as pool: assert pool.apply(one)",
        "passed",
    ),
    "expected.py": ("raise KeyError", "passed"),
    "test_good.py": (CASE.format("def test_it(self): pass"), "passed"),
    "streams.py": ("import sys; assert not sys.stdin.read(); sys.stdout.close()", "passed"),
    "raises_a_skip.py": (
        "import unittest; raise unittest.SkipTest",
        "failed: unittest.case.SkipTest",
    ),
    "test_subtests.py": (
        CASE.format("def test_it(self):\n    with self.subTest(): self.skipTest('odd')"),
        "skipped: ran no test: odd",
    ),
    "code.py": ("raise SystemExit(3)", "failed: exit code 3 during call"),
    "message.py": ("raise SystemExit('wh' + 'y')", "failed: why"),
    "raises.py": ("def f(): 1 / 0\nf()", "failed: raises.py:1: in f"),
    "late.py": ("import atexit, os; atexit.register(os.abort)", "failed: SIGABRT at exit"),
    "test_bad.py": (CASE.format("def test_it(self): assert 0"), "failed: FAILED (failures=1)"),
    "test_none.py": (CASE.format("pass"), "skipped: ran no test"),
    "test_skips.py": (CASE.format("def test_it(self): self.skipTest('no TPU')"), "skipped: no TPU"),
}


@MODES
def test_scripts(suite, mode):
    (suite.path / "tools").mkdir()
    (suite.path / "tools/beside.py").touch()
    for name, (source, _) in SCRIPTS.items():
        (suite.path / "tools" / name).write_text(source)
    option = rules(
        suite,
        """
        [[rule]]
        match = "tools"
        script = true
        [[rule]]
        match = "tools/beside.py"
        script = false
        [[rule]]
        match = "tools/returns.py"
        args = "--n '1 2'"
        [[rule]]
        match = "tools/expected.py"
        exitcode = 1
        """,
    )
    run = suite.run(option, mode, "-v")
    assert len(run.cases) == len(SCRIPTS)
    for name, (_, expected) in SCRIPTS.items():
        outcome, _, says = expected.partition(": ")
        assert f"tools/{name}::__main__ {outcome.upper()}" in run.output, run.output
        assert says in run.text("__main__")
    strict = suite.run(option, mode, "--xla-strict", "tools/test_none.py")
    assert "--xla-strict forbids" in strict.expect(__main__="failed").text("__main__")


def test_a_script_under_several_environments_and_ranks(suite):
    suite.write("note('ran', os.environ['RANK'], os.environ.get('A'))", name="check")
    option = rules(
        suite, '[[rule]]\nmatch = "check.py"\nscript = true\nnprocs = 2\nenv = [{}, {A = 1}]'
    )
    suite.run(option).expect(**{"__main__[default]": "passed", "__main__[A=1]": "passed"})
    assert sorted(suite.notes("ran")) == ["0 1", "0 None", "1 1", "1 None"]
    assert set(suite.run(option, "--xla-isolate=off").outcomes.values()) == {"skipped"}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[[rule]]\nmatch = "*"\ntimout = 3', "rule 1: unknown key 'timout'"),
        ('[[rule]]\nmatch = "*"\n[[rule]]\nmatch = "*"\ndevices = 0', "rule 2: devices = 0"),
        ('[[rule]]\nmatch = "*"\nenv = {A = true}', "the value of A"),
        ('[[rule]]\nmatch = "*"\nenv = []', "an empty list"),
        ('[[rule]]\nmatch = ["*", "tset_*.py::a"]', "'tset_*.py::a' names no file"),
        ("[[rule]]\ntimeout = 3", "needs a match"),
        ("[[rule]]\nmatch = test_it.py", "line 2"),
        ('[rule]\nmatch = "*"', "double brackets"),
        ('[[rules]]\nmatch = "*"', "unknown key 'rules'"),
        ('[[rule]]\nmatch = "*"\nnprocs = 2\ndevices = 2', "does not take devices"),
        ('[[rule]]\nmatch = "*::a"\nscript = true', "a whole file"),
    ],
)
def test_a_bad_file_is_a_usage_error(suite, text, says):
    suite.write("def test_it(): note('ran')")
    run = suite.run(rules(suite, text))
    assert (run.code, suite.notes("ran")) == (pytest.ExitCode.USAGE_ERROR, [])
    assert "rules.toml" in run.output
    assert says in run.output


def test_a_file_as_windows_saves_it_and_from_the_ini_file(suite):
    suite.write("def test_it(xla_world_size): assert xla_world_size == 2")
    text = '[[rule]]\r\nmatch = "./test_it.py"\r\nnprocs = 2\r\ntimeout = "2 min"\r\n'
    (suite.path / "rules.toml").write_bytes(text.encode("utf-8-sig"))
    suite.ini("xla_rules = rules.toml")
    suite.run().expect(test_it="passed")


@pytest.mark.parametrize(
    "args",
    ["", "-k one", "test_it.py test_other.py::test_else", "--xla-isolate=imports", "-p xdist -n1"],
)
def test_a_name_that_its_file_lacks_is_a_usage_error(suite, args):
    suite.write("def test_one(): note('ran')\ndef test_two(): note('ran')")
    suite.write("def test_else(): note('ran')", name="test_other")
    option = rules(suite, '[[rule]]\nmatch = ["test_it.py::test_two", "test_it.py::test_onr"]')
    run = suite.run(option, *args.split())
    assert (run.code, suite.notes("ran")) == (pytest.ExitCode.USAGE_ERROR, []), run.output
    assert "rule 1: match = 'test_it.py::test_onr' names no test; the nearest is" in run.output
    assert "test_two" not in run.output


def test_a_name_is_checked_only_against_all_the_tests_that_it_could_mean(suite):
    suite.write("def test_one(): pass\ndef test_two(): assert False")
    suite.write("def test_else(): pass", name="test_other")
    option = rules(suite, '[[rule]]\nmatch = ["test_it.py::test_one", "*::test_else"]')
    for args in ("-k two", "--lf", "test_it.py::test_two", "test_it.py -k two"):
        suite.run(option, *args.split()).expect(test_two="failed")
    suite.write("pytest.skip(allow_module_level=True)", name="test_other")
    assert suite.run(option).code == pytest.ExitCode.TESTS_FAILED
    suite.write("def test_renamed(): pass", name="test_other")
    assert suite.run(option).code == pytest.ExitCode.USAGE_ERROR


@MODES
def test_a_rule_for_one_parameter_holds_for_its_copies(suite, mode):
    suite.write("""
        @pytest.mark.parametrize("n", [2])
        def test_it(n, xla_world_size): assert xla_world_size == n
    """)
    text = '[[rule]]\nmatch = "test_it.py::test_it[2]"\nnprocs = 2\nenv = [{ A = "1" }]'
    suite.run(mode, rules(suite, text)).expect(**{"test_it[2-A=1]": "passed"})
