"""--xla-isolate=imports: the pytest process imports no test module."""

import json
import re
import signal

import pytest

from tests.harness import slow
from tests.pods import start

IMPORTS = "--xla-isolate=imports"
GO_ON = "--continue-on-collection-errors"
VARIED = """
    class Thing:
        pass
    @pytest.fixture(scope="module", params=["x", "y"])
    def shared(request): return request.param
    @pytest.mark.slow(Thing())
    @pytest.mark.parametrize("value", [1, Thing(), pytest.param(3, marks=pytest.mark.xfail(raises=KeyError))])
    def test_values(value, shared):
        "Its docstring."
        if value == 3: raise KeyError
    class TestOuter:
        class TestInner:
            def test_deep(self, shared): assert shared == "x"
    class Case(unittest.TestCase):
        def test_method(self): warnings.warn("from a test")
    @pytest.mark.skipif("sys.platform == 'linux'", reason="by a string")
    def test_skipped(): pass
    @pytest.mark.asyncio
    async def test_async(): pass
    def test_tagged(): pass
    test_tagged.tag = True
    warnings.warn("from an import")
"""


@pytest.mark.parametrize(
    "options",
    [
        "-k tag",
        "-m slow",
        "test_it.py::TestOuter::TestInner test_it.py::test_values[x-value1]",
        "--deselect test_it.py::test_values[y-1] -rs",
        "-x",
        "--doctest-modules test_doc.py",
        slow("-p xdist -n2"),
    ],
)
def test_a_run_gives_what_plain_pytest_gives(suite, options):
    suite.ini("markers = slow")
    suite.write(VARIED)
    suite.write("pytest.importorskip('absent')", name="test_missing")
    (suite.path / "test_doc.py").write_text('"""\n>>> 1\n2\n"""\ndef test_beside(): pass')
    plain, ours = (suite.run("-p", "asyncio", *options.split(), *mode) for mode in ([], [IMPORTS]))
    assert (ours.outcomes, ours.code) == (plain.outcomes, plain.code), ours.output
    assert "-n2" in options or list(ours.outcomes) == list(plain.outcomes)
    for text in (
        "UserWarning: from an import",
        "UserWarning: from a test",
        "SKIPPED [1] test_missing.py:",
    ):
        assert (text in ours.output) == (text in plain.output)


def test_collect_only_and_last_failed(suite):
    suite.ini("markers = slow\n  asyncio")
    suite.write(VARIED)
    trees = [
        re.findall(r"(?m)^ +(?:<|Its doc).*", suite.run("--co", "-v", *mode).output)
        for mode in ([], [IMPORTS])
    ]
    assert len(trees[0]) > 15
    assert trees[1] == trees[0]
    suite.run(IMPORTS, "-k", "not async")
    suite.run(IMPORTS, "--lf").expect(**{"test_deep[y]": "failed"})


def test_a_module_has_its_import_to_itself(suite):
    suite.write(
        """
        import json
        os.environ["A"], json.dumps = "1", None
        note("import", os.getpid())
        directory = __import__("tempfile").TemporaryDirectory(prefix="made-at-import")
        @pytest.mark.parametrize("n", range(3))
        def test_a(n): assert os.environ.pop("A") == "1" and sys.argv == ["test_a.py"]
        """,
        name="test_a",
    )
    suite.write(
        "import json\ndef test_b(): assert json.dumps and 'A' not in os.environ", name="test_b"
    )
    run = suite.run(IMPORTS)
    assert (run.code, len(run.cases)) == (0, 4), run.output
    assert len(suite.notes("import")) == 1  # the process that lists its tests is forked for them
    assert str(run.process.pid) not in suite.notes("import")
    assert not list(suite.tmp.glob("made-at-import*"))


def test_a_module_that_cannot_be_forked_is_imported_by_each_test(suite):
    suite.write("""
        thread = threading.Thread(target=hang, daemon=True); thread.start()
        note("import")
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): assert thread.is_alive()
    """)
    assert suite.run(IMPORTS).code == 0
    assert len(suite.notes("import")) == 1 + 3


def test_ranks_have_their_own_random_state_unless_it_is_seeded(suite):
    draw = "import random\n{}\n@xla_spawn(2)\ndef test_{}(): note('{}', random.random(), AT_IMPORT)"
    for name, line in {
        "free": "AT_IMPORT = 0",
        "drawn": "AT_IMPORT = random.random()",
        "seeded": "random.seed(1); AT_IMPORT = random.random()",
    }.items():
        suite.write(draw.format(line, name, name), name=f"test_{name}")
    assert suite.run(IMPORTS).code == 0
    assert [len(set(suite.notes(name))) for name in ("free", "seeded")] == [2, 1]
    assert len({note.split()[1] for note in suite.notes("drawn")}) == 2


TROUBLE = {
    "crash": ("segfault()", "SIGSEGV during import.*in segfault.*test_crash.py"),
    "leaves": ("print('by' + 'e', flush=True); os._exit(0)", "exit code 0 during import.*bye"),
    "exits": ("sys.exit(0)", "exit code 0|SystemExit: 0"),
    "hangs": ("hang()", "timed out after 12 s during import.*in hang"),
    "raises": ("1 / 0", "ZeroDivisionError"),
    "syntax": ("def (", "SyntaxError"),
    "at_exit": ("atexit.register(os.abort)", "SIGABRT at exit"),
    "in_a_class": (
        "class TestIt:\n  @pytest.mark.parametrize('x', [1])\n  def test_it(self): pass",
        "uses no argument 'x'",
    ),
}


@pytest.mark.parametrize("start", ["auto", slow("fresh")])
def test_trouble_at_import_is_that_modules_error(suite, start):
    for name, (code, _) in TROUBLE.items():
        suite.write(code, name=f"test_{name}")
    suite.write("def test_good(): pass")
    run = suite.run(IMPORTS, GO_ON, "--xla-timeout=12", f"--xla-start={start}")
    assert (run.code, run.outcomes.pop("test_good")) == (1, "passed")
    assert list(run.outcomes.values()) == ["error"] * len(TROUBLE)
    for name, (_, says) in TROUBLE.items():
        text = run.text("TestIt" if name == "in_a_class" else f"test_{name}")
        assert re.search(says, text, re.DOTALL), text
    assert "ERROR test_crash.py - SIGSEGV during import" in run.output
    assert "ERROR test_raises.py - ZeroDivisionError" in run.output


def test_a_test_that_was_listed_and_is_not_found_fails(suite):
    suite.write("""
        pytestmark = xla_isolated(env={"OTHER": 1})  # so it is imported again
        if not Path("seen.txt").exists():
            note("seen")
            def test_gone(): pass
        def test_stays(): pass
    """)
    suite.write(
        "Path('once.txt').exists() and segfault(); note('once')\n@xla_isolated(fresh=True)\ndef test_later(): pass",
        name="test_later",
    )
    run = suite.run(IMPORTS).expect(test_gone="failed", test_stays="passed", test_later="failed")
    assert "collected 0 tests named test_gone" in run.text("test_gone")
    assert run.text("test_later").startswith("SIGSEGV during import")


def test_strict_refuses_a_skipped_module(suite):
    suite.write("pytest.importorskip('absent')", name="test_missing")
    suite.write("def test_it(): pass")
    run = suite.run(IMPORTS, "--xla-strict")
    assert run.code == 1
    assert "test_missing.py was skipped with its isolated tests" in run.output


def test_what_hooks_do_to_the_whole_list_reaches_the_test(suite):
    suite.write(
        """
        class Known(Exception): pass
        @pytest.fixture
        def added(): note("added")
        def pytest_collection_modifyitems(items):
            assert isinstance(items[0], pytest.Function) and items[0].cls is None
            assert (items[0].function.__name__, items[0].module.__name__) == ("test_a", "test_a")
            assert not hasattr(items[0].function, "tag")
            items[-1].add_marker(pytest.mark.xfail(raises=Known, strict=True))
            items[0].fixturenames.append("added")
            items[0].user_properties.append(("first", "yes"))
            items[1].add_marker(xla_spawn([2]))
        """,
        name="conftest",
    )
    suite.write(
        "def test_a(): pass\ndef test_ranks(xla_world_size): assert xla_world_size == 2",
        name="test_a",
    )
    suite.write("from conftest import Known\ndef test_b(): raise Known", name="test_b")
    run = suite.run(IMPORTS)
    run.expect(**{"test_a": "passed", "test_ranks[nprocs2]": "passed", "test_b": "xfailed"})
    assert (suite.notes("added"), run.properties("test_a")["first"]) == ([""], "yes")


def test_a_hook_can_group_by_module_class_and_function(suite):
    suite.write(
        """
        def pytest_collection_modifyitems(items):
            for name in ("module", "cls", "function"):
                values = [getattr(item, name) for item in items]
                note("groups", name, len(set(values)), *map(values.index, values))
        """,
        name="conftest",
    )
    suite.write("class Base:\n    def test_inherited(self): pass", name="base")
    for name in ("test_a", "test_b"):
        suite.write(
            """
            from base import Base
            class TestOne(Base):
                @pytest.mark.parametrize("n", range(2))
                def test_own(self, n): pass
            class TestTwo(Base): pass
            def test_plain(): pass
            """,
            name=name,
        )
    assert suite.run("--collect-only").code == suite.run(IMPORTS, "--collect-only").code == 0
    assert suite.notes("groups")[3:] == suite.notes("groups")[:3] != []


def test_a_hook_can_tell_a_coroutine_and_anyio_runs_one(suite):
    suite.write(
        """
        import inspect
        def pytest_collection_modifyitems(items):
            note("async", *(i.originalname for i in items if inspect.iscoroutinefunction(i.obj)))
        """,
        name="conftest",
    )
    suite.write("""
        pytestmark = pytest.mark.anyio
        @pytest.fixture
        def anyio_backend(): return "asyncio"
        def test_plain(): pass
        async def test_function(): raise KeyError
        class TestIt:
            def test_plain_method(self): pass
            async def test_method(self): pass
    """)
    run = suite.run(IMPORTS, "-p", "anyio")
    run.expect(
        test_plain="passed",
        test_plain_method="passed",
        test_method="passed",
        test_function="failed",
    )
    assert "KeyError" in run.text("test_function")
    assert suite.notes("async") == ["test_function test_method"]


@pytest.mark.parametrize("edited", ["", "yes"])
def test_marks_and_fixtures_that_only_a_tests_own_env_gives_are_kept(suite, edited):
    suite.write(
        """
        @pytest.fixture(autouse=os.environ.get("WITH") == "fixture")
        def check(): raise KeyError
        @pytest.fixture
        def added(): pass
        def pytest_collection_modifyitems(items):
            for item in items if os.environ["EDITED"] else ():
                item.add_marker(pytest.mark.skipif(False, reason=""))
                item.fixturenames.append("added")
        """,
        name="conftest",
    )
    suite.write("""
        def only(under, mark): return mark if os.environ.get("WITH") == under else lambda f: f
        @xla_isolated(env={"WITH": "fixture"})
        def test_fixture(): pass
        @only("mark", pytest.mark.filterwarnings("error"))
        @xla_isolated(env={"WITH": "mark"})
        def test_mark(): warnings.warn("deprecated")
        @only(None, pytest.mark.xfail)
        @xla_isolated(env={"WITH": "none"})
        def test_no_mark(): assert False
    """)
    run = suite.run(IMPORTS, EDITED=edited)
    run.expect(test_fixture="error", test_mark="failed", test_no_mark="failed")
    for name, says in {
        "fixture": "KeyError",
        "mark": "deprecated",
        "no_mark": "assert False",
    }.items():
        assert says in run.text(f"test_{name}")


def test_hangs_at_import_count_as_timeouts(suite):
    for name in "abc":
        suite.write("hang()", name=f"test_{name}")
    run = suite.run(IMPORTS, "--xla-timeout=2", "--xla-max-hangs=1")
    assert run.code != 0
    assert run.output.count("ERROR collecting") == 1
    assert "stopping after 1 timeouts" in run.output


@pytest.mark.parametrize(
    "use",
    [
        "item.function.tag",
        "getattr(item.module, 'LIMIT', None)",
        "inspect.signature(item.function)",
        "item.obj()",
        "item.callspec.params['value'] == 1",
        "bool(item.callspec.params['value'])",
        "item.obj = print",
        "item.callspec.params['value'] = 2",
        "item.own_markers[0].kwargs.update(strict=True)",
    ],
)
def test_what_a_hook_cannot_know_is_an_error(suite, use):
    suite.write(
        f"import inspect\ndef pytest_collection_modifyitems(items):\n  for item in items: {use}",
        name="conftest",
    )
    suite.write("""
        LIMIT = 1
        @pytest.mark.parametrize("value", [object()])
        def test_it(value): note("ran")
        test_it.tag = 1
    """)
    run = suite.run(IMPORTS)
    assert (run.code, suite.notes("ran")) == (pytest.ExitCode.USAGE_ERROR, [])
    assert re.search(r"conftest.py:\d+: cannot .* lives in another process", run.output)


def test_nor_can_a_modules_mark_be_taken_off_or_its_fixtures_be_shown(suite):
    hook = "def pytest_collection_modifyitems(items): items[0].parent.own_markers.clear()"
    suite.write(hook, name="conftest")
    suite.write("pytestmark = pytest.mark.skip\ndef test_it(): pass")
    for run in (suite.run(IMPORTS), suite.run(IMPORTS, "--fixtures-per-test")):
        assert run.code == pytest.ExitCode.USAGE_ERROR
        assert "lives in another process" in run.output


def test_other_collectors_odd_paths_and_new_names(suite):
    suite.write(
        """
        class Lint(pytest.Item):
            def runtest(self): assert False
        class Linted(pytest.File):
            def collect(self): yield Lint.from_parent(self, name="lint")
        def pytest_collect_file(file_path, parent):
            if file_path.name == "test_skips.py": return Linted.from_parent(parent, path=file_path)
        def pytest_collection_modifyitems(items): items[0].name = "renamed"
        """,
        name="conftest",
    )
    suite.write("pytest.importorskip('absent')", name="test_skips")
    (suite.path / "a[1]").mkdir()
    suite.write("def test_it(): pass", name="a[1]/test_[x] y")
    outcomes = suite.run(IMPORTS).outcomes
    by_name = {name.rpartition("::")[2]: outcome for name, outcome in outcomes.items()}  # pytest 8
    assert by_name == {"test_it": "passed", "lint": "failed", "test_skips": "skipped"}


def test_coverage_and_reruns(suite):
    (suite.path / "code_under_test.py").write_text("AT_IMPORT = 1\ndef used():\n    return 1\n")
    suite.write("""
        import code_under_test
        def test_it(request): code_under_test.used() < request.node.execution_count or segfault()
    """)
    plugins = "-p pytest_cov --cov=code_under_test --cov-report=json -p rerunfailures --reruns=1"
    suite.run(IMPORTS, *plugins.split()).expect(test_it="passed")
    assert (
        json.loads((suite.path / "coverage.json").read_text())["totals"]["percent_covered"] == 100
    )


def test_shared_processes_and_threads(suite):
    suite.write("""
        @xla_isolated(scope="class")
        class TestShared:
            def test_1(self): note("pid", os.getpid())
            def test_2(self): note("pid", os.getpid())
        @xla_spawn(4)
        def test_ranks(xla_rank): note("rank", xla_rank)
    """)
    assert suite.run(IMPORTS, "--xla-simulate=v3-8").code == 0
    assert (len(set(suite.notes("pid"))), sorted(suite.notes("rank"))) == (1, list("0123"))


def test_a_conftest_that_starts_a_thread_is_named(suite):
    suite.write("threading.Thread(target=hang, daemon=True, name='mine').start()", name="conftest")
    suite.write("def test_it(): assert threading.active_count() == 2")
    assert "started the thread 'mine'" in suite.run(IMPORTS).expect(test_it="passed").output


@pytest.mark.parametrize(
    "bound", ["_MOST_LAYERS = 5", "_MOST_MEMORY = 1", slow("_LEAST_SPARE = 2**60")]
)
def test_the_layers_are_bounded_however_many_modules_there_are(suite, bound):
    suite.write(
        f"""
        from pytest_xla_isolate._controller import layers
        layers.{bound}
        os.environ.setdefault("TOP", str(os.getpid()))
        """,
        name="conftest",
    )
    count = """
        import psutil, random
        @pytest.mark.parametrize("drawn", [random.random(), random.random()])
        def test_it(drawn): note("alive", len(psutil.Process(int(os.environ["TOP"])).children(True)))
    """
    for number in range(9):
        suite.write(count, name=f"test_{number}")
    run = suite.run(IMPORTS)
    assert [*run.outcomes.values()] == ["passed"] * 18, run.output
    assert max(map(int, suite.notes("alive"))) <= 3 * (5 + 3)  # a guardian and a server each


@pytest.mark.parametrize("generation", [1, 2, 3, 4])
def test_a_test_that_kills_an_ancestor_costs_only_itself(suite, generation):
    suite.write(f"""
        import psutil
        @xla_isolated(timeout=3)
        def test_killer(): psutil.Process().parents()[{generation - 1}].kill(); hang()
        def test_next(): pass
    """)
    run = suite.run(IMPORTS).expect(test_killer="failed", test_next="passed")
    assert re.match("lost the test's process|timed out", run.text("test_killer"))


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize("where", ["", "def test_it(): "])
def test_nothing_outlives_pytest(suite, name, where):
    suite.write(
        f"{where}subprocess.Popen(['sleep', '999'], start_new_session=True); note('up'); hang()"
    )
    run = suite.start(IMPORTS)
    suite.await_note("up")
    run.process.send_signal(getattr(signal, name))
    assert run.wait().code != 0
    suite.wait_until_quiet()


@pytest.mark.xla
def test_on_the_real_torch_xla(suite):
    suite.write(
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == '_XLAC' and args[1] and note('loaded'))",
        name="loads",
    )
    suite.write(
        """
        ONES = torch.ones(2, device=torch_xla.device())
        @pytest.mark.parametrize("n", range(2))
        def test_greedy(n): assert (ONES + n).sum().item() == 2 + 2 * n
        """,
        name="test_greedy",
        xla=True,
    )
    suite.write(
        """
        @xla_spawn(4)
        def test_ranks(xla_device):
            note("drawn", torch.rand(1).item())
            assert xm.all_reduce("sum", torch.ones(1, device=xla_device)).item() == 4
        """,
        name="test_ranks",
        xla=True,
    )
    suite.write(
        """
        assert "torch_xla" not in sys.modules
        os.environ["UNRELATED"] = "1"
        import torch_xla.runtime as xr
        xr.use_spmd()
        def test_spmd(): assert xr.is_spmd()
        """,
        name="test_spmd",
    )
    suite.write(
        """
        import torch
        os.environ["XLA_IR_DEBUG"] = "1"
        import torch_xla
        def test_early():
            assert "location=" in torch_xla._XLAC._get_xla_tensors_text([torch.ones(1, device="xla").sin()])
        """,
        name="test_early",
    )
    run = suite.run(IMPORTS, "--xla-simulate=v4-8", "-p", "loads", PYTHONHASHSEED=None)
    assert (run.code, len(run.cases)) == (0, 5), run.output
    assert len(set(suite.notes("drawn"))) == 4
    assert len(suite.notes("loaded")) == 3  # for each hash seed, and with XLA_IR_DEBUG


@pytest.mark.jax
def test_on_the_real_jax(suite):
    suite.write("""
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
        import jax
        COUNT = jax.device_count()
        def test_it(): assert COUNT == 3
    """)
    suite.write("import jax\ndef test_other(): assert jax.device_count() == 1", name="test_other")
    suite.run(IMPORTS).expect(test_it="passed", test_other="passed")


def test_a_warning_does_not_have_xdists_controller_import_its_module(suite):
    suite.write("""
        note("importers", os.getpid())
        class Stale(UserWarning): pass
        def test_it(): warnings.warn("old weights", Stale)
    """)
    run = suite.run("--xla-isolate=imports", "-p", "xdist", "-n1").expect(test_it="passed")
    assert "UserWarning: Stale: old weights" in run.output
    assert str(run.process.pid) not in suite.notes("importers")


LATE_IMPORT = """
    import multiprocessing
    def want_x64(): os.environ["JAX_ENABLE_X64"] = "1"
    def has_x64():
        import jax
        return jax.config.jax_enable_x64
"""


@pytest.mark.jax
def test_a_variable_reaches_a_framework_that_is_imported_late(suite):
    suite.write(LATE_IMPORT, "want_x64()\ndef test_top(): assert has_x64()", name="test_top")
    suite.write(
        LATE_IMPORT,
        """
        fork = multiprocessing.get_context("fork")
        def work(): want_x64(); return has_x64()
        def fails(): work(); sys.exit(3)
        def test_worker():
            worker = fork.Process(target=fails)
            worker.start(); worker.join()
            assert worker.exitcode == 3
        def test_pool():
            with fork.Pool(1) as pool: assert pool.apply(work)
        @pytest.fixture(scope="module")
        @xla_prefork
        def data(): return 1
        def test_beside_a_prefork_fixture(data): assert work()
        @pytest.fixture(scope="module")
        @xla_prefork
        def sets(): want_x64()
        def test_set_by_a_prefork_fixture(sets): assert has_x64()
        @pytest.fixture
        def room(): os.mkdir("room"); yield; os.rmdir("room")
        @pytest.mark.parametrize("n", range(3))
        def test_torn_down_in_between(room, n): assert work()
        """,
    )
    suite.write(
        LATE_IMPORT,
        "def test_once():\n    note('began')\n    with xla_budget(): has_x64()",
        name="test_budget",
    )
    run = suite.run(IMPORTS)
    assert [*run.outcomes.values()] == ["passed"] * 9, run.output
    assert len(suite.notes("began")) == 1


@pytest.mark.jax
def test_prefork_fixtures_may_import_the_framework(suite):
    suite.write(
        LATE_IMPORT,
        """
        @pytest.fixture(scope="session")
        @xla_prefork
        def config(): yield {}; want_x64(); assert has_x64()
        @pytest.fixture(scope="module")
        @xla_prefork
        def model(config): want_x64(); config["x64"] = has_x64()
        def test_it(config, model): assert config["x64"]
        """,
    )
    suite.run(IMPORTS).expect(test_it="passed")


@pytest.mark.jax
def test_one_host_of_a_pod_may_import_the_framework(suite):
    suite.write(
        LATE_IMPORT,
        """
        @xla_spawn
        def test_it(xla_rank):
            if xla_rank == 0: want_x64(); assert has_x64()
        """,
    )
    for run in start(suite, IMPORTS, IMPORTS):
        run.wait().expect(test_it="passed")


@pytest.mark.jax
def test_a_late_import_does_not_cost_a_shared_process_its_teardown(suite):
    suite.write(
        LATE_IMPORT,
        """
        pytestmark = xla_isolated(scope="module")
        @pytest.fixture(scope="module")
        def wide(): yield; raise KeyError
        def test_1(wide): pass
        def test_2(): want_x64(); assert has_x64()
        """,
    )
    assert "KeyError" in suite.run(IMPORTS).expect(test_1="passed", test_2="error").text("test_2")
