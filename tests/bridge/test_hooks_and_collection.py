"""Hooks and collectors give plain pytest's answer, wherever a file is collected."""

import re

import pytest

from tests.harness import slow

IMPORTS = "--xla-isolate=imports"
XDIST = "-p xdist -n2"
KINDS = """
    import enum
    Kind = enum.Enum("Kind", "HOST CHIP")
    class Word(str, enum.Enum): CPU = "cpu"
    def helper(): pass
    class TestShared:
        def test_shared(self): pass
"""
USES_KINDS = """
    from kinds import Kind, TestShared, Word, helper
    @pytest.mark.on(Kind.CHIP, 1, by={"f": helper}, word=Word.CPU)
    @pytest.mark.parametrize("kind, nested, n", [(Kind.HOST, [(Kind, 1)], 2)])
    def test_it(kind, nested, n): pass
"""
HOOK = """
    def pytest_collection_modifyitems(items):
        shared, item = items
        params, mark = item.callspec.params, item.get_closest_marker("on")
        {}
"""


def write_kinds(suite, body, head=""):
    suite.ini("markers = on")
    suite.write(KINDS, name="kinds")
    suite.write(head, HOOK.format(body), name="conftest")
    suite.write(USES_KINDS)


def test_a_hook_gets_the_real_object_that_it_has_imported(suite):
    questions = [
        "params['kind'] is params.get('kind') is Kind.HOST",
        "type(params['kind']) is Kind and isinstance(params['kind'], Kind)",
        "[*params.values()][0] is dict(params.items())['kind'] is Kind.HOST",
        "{**params}['kind'] is params.copy()['kind'] is (params | {})['kind'] is Kind.HOST",
        "params['nested'][0][0] is Kind",
        "mark.args[0] is [*mark.args][0] is mark.args[:1][0] is (mark.args + ())[0] is Kind.CHIP",
        "Kind.CHIP in mark.args and mark.args == (Kind.CHIP, 1)",
        "mark.kwargs['by']['f'] is helper",
        "shared.cls is shared.parent.obj is TestShared",
        "shared.function is TestShared.test_shared",
    ]
    write_kinds(suite, f"note('answers', {', '.join(questions)})", "from kinds import *")
    suite.run(IMPORTS).expect(test_shared="passed", **{"test_it[Kind.HOST-nested0-2]": "passed"})
    assert suite.notes("answers") == [" ".join(["True"] * len(questions))]


@pytest.mark.parametrize(
    "use",
    [
        "params['kind'] is None",
        "type(params.get('nested'))",
        "[*params.values()]",
        "params.copy()",
        "first, _ = mark.args",
        "mark.kwargs['by']",
        "cls = shared.cls; from kinds import TestShared",
    ],
)
def test_what_a_hook_has_not_imported_is_refused(suite, use):
    write_kinds(suite, use)
    run = suite.run(IMPORTS)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert re.search(r"conftest.py:\d+: (cannot read|got a stand-in for) <", run.output)


@pytest.mark.parametrize(
    "use",
    [
        "type(shared.cls) is type",
        "type(items[1].function)",
        "owner = getattr(shared, 'cls', None); type(owner)",
    ],
)
def test_the_type_of_a_stand_in_is_refused(suite, use):
    write_kinds(suite, use)
    run = suite.run(IMPORTS)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert re.search(r"conftest.py:\d+: cannot take the type of <", run.output)


def test_other_types_can_be_taken(suite):
    write_kinds(suite, "name = shared.cls.__name__; note('read', type(name).__name__)")
    assert suite.run(IMPORTS, "--co").code == 0
    assert suite.notes("read") == ["str"]


def test_plain_values_beside_others_can_be_read(suite):
    write_kinds(suite, "note('read', params['n'], mark.args[1], len(mark.args), *mark.kwargs)")
    assert suite.run(IMPORTS, "--co").code == 0
    assert suite.notes("read") == ["2 1 2 by word"]
    if pytest.version_tuple >= (8, 3):
        assert "cannot compare <kinds.Word>" in suite.run(IMPORTS, "-m", "on(word='cpu')").output


@pytest.mark.parametrize("place", ["", "path=file_path, nodeid='test_it.py::audit'"])
def test_each_collector_of_a_file_keeps_its_tests_and_its_marks(suite, place):
    suite.write(
        f"""
        class Licence(pytest.Item):
            def runtest(self): assert False
        class Audit(pytest.Collector):
            def collect(self): yield Licence.from_parent(self, name="licence")
        def pytest_collect_file(file_path, parent):
            if file_path.name == "test_it.py": return Audit.from_parent(parent, name="audit", {place})
        def pytest_collection_finish(session):
            note(f"ids{{os.getpid()}}", *(i.nodeid for i in session.items))
        """,
        name="conftest",
    )
    suite.write("pytestmark = pytest.mark.skip\ndef test_it(): pass")
    runs = [suite.run(*mode) for mode in ([], [IMPORTS])]
    assert [sorted(run.outcomes.values()) for run in runs] == [["failed", "skipped"]] * 2
    plain, ours = (suite.notes(f"ids{run.process.pid}") for run in runs)
    assert ours == plain


ENV = "pytestmark = xla_isolated(env={'A': '1'})\n"
HIDDEN = "if 'A' in os.environ:\n    def test_hidden(): pass\n"
SKIPS = "if 'A' not in os.environ: pytest.skip('no A', allow_module_level=True)\n"


def rule(suite, text):
    (suite.path / "rules.toml").write_text(f"[[rule]]\n{text}")
    suite.ini("xla_rules = rules.toml")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (ENV + HIDDEN, ""),
        (ENV + HIDDEN, IMPORTS),
        (ENV + HIDDEN, XDIST),
        (ENV + HIDDEN + "def test_seen(): pass", XDIST),
        (SKIPS + ENV + HIDDEN, ""),
        (SKIPS + ENV + HIDDEN, IMPORTS),
        (SKIPS + HIDDEN, "rule"),
    ],
    ids=["empty", "imports", "xdist", "xdist beside another", "skips", "skips imports", "rule"],
)
def test_a_test_that_only_its_env_defines_fails_the_run(suite, source, options):
    suite.write(source)
    if options == "rule":
        rule(suite, "match = 'test_it.py'\nenv = [{}, {A = '1'}]")
    run = suite.run(*options.removeprefix("rule").split())
    assert run.code == 1, run.output
    assert re.search(r"never collected:\s+test_it.py::test_hidden", run.output)


def test_so_does_an_empty_file_that_its_env_breaks(suite):
    suite.write(ENV + "if 'A' in os.environ: 1 / 0")
    run = suite.run()
    assert run.code == 1
    assert re.search(r"(?s)ZeroDivisionError.*importing test_it.py under \[A=1\]", run.output)


def test_a_deselected_file_is_not_imported_under_its_env(suite):
    noted = ENV + "if 'A' in os.environ: note('imported')\n"
    suite.write(noted + HIDDEN, name="test_empty")
    suite.write(noted + "def test_unwanted(): pass", name="test_unwanted")
    suite.write("def test_it(): pass")
    suite.run("--deselect=test_empty.py", "-k", "not unwanted").expect(test_it="passed")
    assert suite.notes("imported") == []


@pytest.mark.parametrize("mode", ["marked", "imports"])
@pytest.mark.parametrize(
    "options",
    ["-k not(hidden) --doctest-modules", "test_it.py::test_one", slow(f"-k not(hidden) {XDIST}")],
)
def test_no_test_is_missed_that_was_collected_or_not_asked_for(suite, mode, options):
    rule(
        suite,
        "match = 'test_*.py'\nenv = [{B = '1'}, {B = '2'}]\n"
        "[[rule]]\nmatch = 'test_doc.py'\nenv = {B = '1'}\n"
        "[[rule]]\nmatch = 'train.py'\nscript = true\nenv = [{B = '1'}, {B = '2'}]",
    )
    suite.write("def test_one(): pass\n@xla_isolated(env={'A': '1'})\ndef test_two(): pass")
    suite.write(ENV + HIDDEN, name="test_empty")
    suite.write("pytest.importorskip('absent')", name="test_missing")
    (suite.path / "test_doc.py").write_text('"""\n>>> 1\n1\n"""')
    (suite.path / "train.py").write_text("")
    run = suite.run(f"--xla-isolate={mode}", *options.split())
    assert (run.code, run.outcomes["test_one[B=2]"]) == (0, "passed"), run.output


@pytest.mark.parametrize("marker", ["xla_isolated(fresh=True)", "xla_spawn(2)"])
def test_the_marks_that_hold_are_those_of_the_whole_list(suite, marker):
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            class Local(Exception): pass
            items[0].add_marker(pytest.mark.xfail)
            items[-1].parent.add_marker(pytest.mark.skip if len(items) == 1 else pytest.mark.on)
            for item in items:
                item.error = Local
                if item.name == "test_c": item.add_marker(pytest.mark.xfail(raises=Local))
                if item.name == "test_d" and len(items) > 2: item.add_marker(pytest.mark.xfail)
        """,
        name="conftest",
    )
    suite.ini("markers = on")
    for name, source in {
        "a": "def test_a(): assert False",
        "b": "def test_b(request): assert 'xfail' in request.keywords",
        "c": "def test_c(request): raise request.node.error\ndef test_d(): assert False",
    }.items():
        suite.write(f"pytestmark = {marker}", source, name=f"test_{name}")
    suite.run().expect(test_a="xfailed", test_b="failed", test_c="xfailed", test_d="xfailed")


def test_a_hook_that_needs_other_files_is_named(suite):
    suite.write("def pytest_collection_modifyitems(items): items[1]", name="conftest")
    suite.write("@xla_isolated(fresh=True)\ndef test_a(): pass", name="test_a")
    suite.write("def test_b(): pass", name="test_b")
    text = suite.run().expect(test_a="failed", test_b="passed").text("test_a")
    assert re.search(r"(?s)raised IndexError.*only the tests of test_a.py.*conftest.py", text)
