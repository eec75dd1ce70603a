"""What a conftest gathers in a test's process is there when the run ends."""

import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

MODES = [
    ["--xla-isolate=all"],
    ["--xla-isolate=all", "--xla-start=fresh"],
    ["--xla-isolate=all", "--xla-jobs=2"],
    ["--xla-isolate=imports"],
]

GATHERER = """
    import collections, dataclasses, datetime

    @dataclasses.dataclass
    class Result:
        name: str
        day: datetime.date

    RESULTS, UNUSED, BY_KIND, TOTAL, LAST = [], {"a", "b", "c"}, {}, 0, None
    OUTCOMES, PROTOCOLS = collections.Counter(), []
    SEEN = pytest.StashKey()

    class Reporter:
        shared = []
        def __init__(self): self.files = {"old": 1}
        def pytest_terminal_summary(self): note("end", self.shared, self.files)

    def pytest_configure(config):
        config.stash[SEEN], config.reporter = [], Reporter()
        config.pluginmanager.register(config.reporter)

    def pytest_sessionstart(session):
        session.reports = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(item):
        PROTOCOLS.append(item.name)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        if call.when == "call":
            OUTCOMES[report.outcome] += 1
            item.session.reports[item] = report
        return report

    @pytest.fixture
    def record(request):
        def record(name):
            global TOTAL, LAST
            TOTAL, LAST = TOTAL + 2, name
            RESULTS.append(Result(name, datetime.date(2020, 1, 1)))
            UNUSED.discard(name)
            BY_KIND.setdefault("letters", []).append(name)
            request.config.stash[SEEN].append(name)
            request.config.reporter.shared.append(name)
            request.config.reporter.files.pop("old", None)
            request.config.reporter.files[name] = Path(name)
        return record

    def pytest_terminal_summary(config, terminalreporter):
        reports = terminalreporter._session.reports
        note("end", RESULTS, UNUSED, BY_KIND, TOTAL, LAST, OUTCOMES, PROTOCOLS, config.stash[SEEN])
        note("end", [(item.name, report.outcome, "boom" in report.longreprtext) for item, report in reports.items()])
"""


@pytest.mark.parametrize("mode", MODES, ids=" ".join)
def test_the_run_ends_with_what_plain_pytest_has(suite, mode):
    suite.write(GATHERER, name="conftest")
    suite.write("""
        def test_a(record): record("a")
        def test_b(record): record("b"); assert 0, "boom"
        def test_nothing(): pass
    """)
    suite.run()
    plain = suite.notes("end")
    assert "Result(name='b'" in "".join(plain)
    suite.run(*mode).expect(test_a="passed", test_b="failed", test_nothing="passed")
    assert suite.notes("end") == plain * 2


def test_shared_processes_ranks_and_unmarked_tests_each_count_once(suite):
    suite.write(
        """
        NAMES = []
        @pytest.fixture(scope="module", autouse=True)
        def module(request):
            yield
            NAMES.append(f"end of {request.node.name}")
        @pytest.fixture
        def names(): return NAMES
        def pytest_terminal_summary(): note("end", *sorted(NAMES))
        """,
        name="conftest",
    )
    suite.write("""
        pytestmark = xla_isolated(scope="module")
        def test_one(names): names.append("one")
        def test_two(names): names.append("two")
    """)
    suite.write("@xla_spawn(2)\ndef test_ranks(names): names.append('ranks')", name="test_ranks")
    suite.write("def test_here(names): assert not names; names.append('here')", name="test_z")
    assert suite.run().code == 0
    ends = "end of test_it.py end of test_ranks.py end of test_z.py"
    assert suite.notes("end") == [f"{ends} here one ranks two"]


def test_a_conftest_can_fail_the_run_for_what_it_gathered(suite):
    suite.write(
        """
        LEAKS = []
        @pytest.fixture
        def leak(): LEAKS.append(threading.Lock())
        def pytest_sessionfinish(session):
            if LEAKS:
                note("leaks", LEAKS)
                session.exitstatus = 1
        """,
        name="conftest",
    )
    suite.write("@xla_isolated\ndef test_it(leak): pass")
    assert suite.run().code == 1
    assert suite.notes("leaks") == ["[<_thread.lock>]"]


def test_a_number_is_merged_as_its_statement_says(suite):
    suite.write(
        """
        WORST, TOTAL, FLAG, STATS, BY_NAME = 0, 0.0, 0, {"low": 9, "runs": 0}, {}
        @pytest.fixture
        def record():
            def record(x):
                global WORST, TOTAL, FLAG
                WORST = max(WORST, x)
                TOTAL += x
                FLAG = 1
                STATS["low"] = min(x, STATS["low"])
                STATS["runs"] += 1
                BY_NAME["all"] = BY_NAME.get("all", 0) + x
            return record
        def pytest_sessionfinish(): note("end", WORST, TOTAL, FLAG, STATS, BY_NAME)
        """,
        name="conftest",
    )
    suite.write("@pytest.mark.parametrize('x', [3, 5, 4])\ndef test_it(record, x): record(x)")
    assert suite.run("--xla-isolate=all").code == 0
    assert suite.notes("end") == ["5 12.0 1 {'low': 3, 'runs': 3} {'all': 12}"]


def test_a_test_can_count_a_failure(suite):
    suite.write("@xla_isolated\ndef test_it(request): request.session.testsfailed += 1")
    assert suite.run().code == 1


def test_what_cannot_be_copied_is_never_made_up(suite):
    suite.write(
        """
        SERVER, CHECKS = None, []
        @pytest.fixture
        def server():
            global SERVER
            SERVER = subprocess.Popen(["true"])
            SERVER.wait()
            CHECKS.append(lambda: False)
        def pytest_sessionfinish():
            note("server", SERVER)
            assert all(check() for check in CHECKS)
        """,
        name="conftest",
    )
    suite.write("@xla_isolated\ndef test_it(server): pass")
    run = suite.run()
    assert run.code == 4
    assert "<lambda>>, which an isolated test had left for it" in run.output
    assert suite.notes("server") == ["None"]


@pytest.mark.xla
def test_no_tensor_reaches_the_pytest_process(suite):
    suite.write(
        """
        LOSSES = []
        @pytest.fixture
        def losses(): return LOSSES
        def pytest_terminal_summary(): note("end", LOSSES[0] * 2, LOSSES[1:], "torch" in sys.modules)
        """,
        name="conftest",
    )
    suite.write(
        """
        class Model(torch.nn.Module): pass
        def test_it(losses, xla_device):
            loss = torch.ones(()).to(xla_device) * 2
            losses += [loss.cpu().numpy().sum(), loss, Model()]
        """,
        xla=True,
    )
    suite.run("--xla-isolate=imports").expect(test_it="passed")
    assert suite.notes("end") == ["4.0 [<torch.Tensor>, <test_it.Model>] False"]


def test_a_hook_may_ask_for_a_listed_class_s_bases(suite):
    suite.write(
        """
        class Slow: pass
        def pytest_collection_modifyitems(items):
            note("slow", *(item.name for item in items if issubclass(item.cls, Slow)))
            note("cases", *(item.name for item in items if issubclass(item.cls, unittest.TestCase)))
        """,
        name="conftest",
    )
    suite.write("""
        from conftest import Slow
        class Middle(Slow): pass
        class TestSlow(Middle):
            def test_slow(self): pass
        class Case(unittest.TestCase):
            def test_case(self): pass
    """)
    suite.run("--xla-isolate=imports").expect(test_slow="passed", test_case="passed")
    assert (suite.notes("slow"), suite.notes("cases")) == (["test_slow"], ["test_case"])


RERUNS = """
    class Busy(OSError):
        def __init__(self, chip, *, again):
            super().__init__(16, "busy")
            self.chip, self.again, self.lock = chip, again, threading.Lock()

    def caused(): raise RuntimeError("outer") from ValueError("inner")
    def in_a_handler():
        try: raise ValueError("inner")
        except ValueError: raise RuntimeError("outer")
    def suppressed():
        try: raise ValueError("inner")
        except ValueError: raise RuntimeError("outer") from None
    def busy(): raise Busy(3, again=True)
    def broken(): raise Busy(3, again=False)
    def grouped(): raise ExceptionGroup("both", [KeyError("k"), Busy(3, again=True)])

    RULES = {
        "except": dict(rerun_except="ValueError"),
        "only": dict(only_rerun=ValueError),
        "class": dict(only_rerun=Busy),
        "attributes": dict(condition=lambda error: getattr(error, "again", 0) and error.errno == error.args[0] == 16),
        "members": dict(condition=lambda error: isinstance(error, ExceptionGroup) and error.exceptions[1].chip == 3),
    }

    @pytest.mark.parametrize("fail", [caused, in_a_handler, suppressed, busy, broken, grouped])
    @pytest.mark.parametrize("rule", [pytest.param(name, marks=pytest.mark.flaky(reruns=1, **rule)) for name, rule in RULES.items()])
    def test_it(request, rule, fail):
        if request.node.execution_count == 1:
            fail()
"""


@pytest.mark.skipif(
    Version(version("pytest-rerunfailures")) < Version("16.7") or sys.version_info < (3, 11),
    reason="these rules need a newer pytest-rerunfailures, and ExceptionGroup",
)
def test_rerun_rules_see_an_error_s_causes_and_attributes(suite):
    suite.write(RERUNS)
    plain = suite.run("-p", "rerunfailures").outcomes
    assert plain["test_it[except-caused]"] == "failed"
    assert plain["test_it[attributes-busy]"] == "passed"
    assert suite.run("-p", "rerunfailures", "--xla-isolate=all").outcomes == plain


def test_data_comes_back_from_wherever_a_conftest_keeps_it(suite):
    suite.write("RESULTS = []", name="helper")
    suite.write(
        """
        import collections, dataclasses, helper
        class Registry: seen = []
        @dataclasses.dataclass(slots=True)
        class Totals:
            count: int
            values: list
        class Proxy:
            def __init__(self, fields): self._fields = fields
            def __getattr__(self, name): return self._fields[name]
        TOTALS, PAIR = Totals(0, []), collections.namedtuple("Pair", "good bad")([], [])
        BEST, WORST, PROXIES = float("inf"), float("-inf"), []

        @pytest.fixture(params=[3, 7, 5])
        def record(request):
            global BEST, WORST
            BEST, WORST = min(BEST, request.param), max(WORST, request.param)
            TOTALS.count += 1
            PROXIES.append(Proxy({"loss": request.param}))
            for values in helper.RESULTS, Registry.seen, TOTALS.values, PAIR.bad:
                values.append(request.param)

        def pytest_sessionfinish():
            note("end", helper.RESULTS, Registry.seen, TOTALS, PAIR, BEST, WORST, [p.loss for p in PROXIES])
        """,
        name="conftest",
    )
    suite.write("def test_it(record): pass")
    assert suite.run().code == suite.run("--xla-isolate=all").code == 0
    plain, isolated = suite.notes("end")
    assert isolated == plain


def test_no_copy_releases_what_a_test_held(suite):
    suite.write(
        """
        class Server:
            def __del__(self): note("released", os.getpid())
        SERVERS = {}
        @pytest.fixture
        def server(): SERVERS["only"] = Server()
        def pytest_sessionfinish():
            SERVERS.clear()
            note("pytest", os.getpid())
        """,
        name="conftest",
    )
    suite.write("@xla_isolated\ndef test_it(server): pass")
    assert suite.run().code == 0
    assert suite.notes("pytest")[0] not in suite.notes("released")


def test_a_conftest_s_data_does_not_count_against_a_memory_limit(suite):
    suite.write(
        "ROWS = {n: {'n': n} for n in range(40_000)}\ndef pytest_sessionfinish(): pass",
        name="conftest",
    )
    suite.write("@xla_isolated(memory_limit='20MB')\ndef test_it(): pass")
    suite.run().expect(test_it="passed")
