"""Suites, written by hand, that are easy to get wrong. Each stands for a kind of fault.

One whose name is in AVOIDED is a strict expected failure, and the generator leaves out its piece of
that name. When the fault is fixed, take the name out: the suite stays as an ordinary test.
"""

from dataclasses import dataclass
from textwrap import dedent

from .suites import Suite

AVOIDED = set()


@dataclass(frozen=True)
class Fault:
    modes: list
    suite: Suite
    # For a suite that crashes or hangs, plain pytest is no oracle: the run must fail with these words.
    fails_with: str = ""


def fault(modes, module, conftest="", fails_with="", **options):
    header = "import os, time, pytest\nfrom notes import note\n"
    files = {
        "conftest.py": header + dedent(conftest),
        "test_a.py": f"{header}pytestmark = EVERY\n{dedent(module)}\n",
    }
    return Fault(modes.split(), Suite(files, **options), fails_with)


FAULTS = {
    "selection by identity": fault(
        "imports",
        """
        from http import HTTPStatus
        @pytest.mark.parametrize("status", [HTTPStatus.OK, HTTPStatus.GONE])
        def test_status(status): assert status is HTTPStatus.OK
        """,
        """
        from http import HTTPStatus
        def pytest_collection_modifyitems(items):
            items[:] = [item for item in items if item.callspec.params["status"] is HTTPStatus.GONE]
        """,
        refusals=("conftest.py",),
    ),
    "collector that is no file": fault(
        "imports",
        "def test_good(): pass",
        """
        class Licence(pytest.Item):
            def runtest(self): raise ValueError("because_unlicensed")
        class Audit(pytest.Collector):
            def collect(self): return [Licence.from_parent(self, name="licence")]
        def pytest_collect_file(file_path, parent):
            if file_path.name.startswith("test_"):
                return Audit.from_parent(parent, name="audit", path=file_path, nodeid="test_a.py::audit")
        """,
    ),
    "hook reads the selection": fault(
        "fresh imports",
        """
        @SOME
        def test_nightly(): assert 0
        """,
        """
        @pytest.fixture(autouse=True)
        def only_by_name(pytestconfig):
            if not pytestconfig.option.keyword:
                pytest.skip("because_not_named")
        """,
        args=("-k", "nightly"),
    ),
    "exit handler": fault(
        "all imports",
        """
        import atexit
        rows = []
        atexit.register(lambda: [note("flushed", row) for row in rows])
        def test_buffers(): rows.append("row")
        """,
    ),
    "failing exit handler": fault(
        "all",
        """
        import atexit
        handles = []
        @atexit.register
        def check():
            if handles:
                os._exit(7)
        def test_forgets_to_close(): handles.append(1)
        """,
        fails_with="exit code 7",
    ),
    "late exception in a thread": fault(
        "all",
        """
        import threading
        def save():
            threading.main_thread().join(2)
            raise OSError("disk" + " full")
        @SOME
        def test_saves(): threading.Thread(target=save).start()
        """,
        args=("-W", "error::pytest.PytestUnhandledThreadExceptionWarning"),
        fails_with="disk full",
    ),
    "values shared by ranks": fault(
        "ranks",
        """
        import random, tempfile
        VALUES = {
            "clock": random.Random(time.time_ns()).random(),
            "drawn": os.urandom(8).hex(),
            "folder": os.path.basename(tempfile.mkdtemp()),
        }
        def test_no_other_rank_has_them(tmp_path):
            for name, value in VALUES.items():
                (tmp_path / f"{name}-{value}").mkdir()
        """,
    ),
    "hash seed shared by ranks": fault(
        "ranks",
        "def test_no_other_rank_has_it(tmp_path): (tmp_path / str(hash('layer'))).mkdir()",
    ),
    "test under env": fault(
        "env",
        """
        def test_always(): pass
        if "FLAVOUR" in os.environ:
            def test_flavoured(): assert 0
        """,
        refusals=("test_flavoured",),
    ),
    "parameter under env": fault(
        "env",
        """
        @pytest.mark.parametrize("taste", sorted({"mild", os.environ.get("FLAVOUR", "mild")}))
        def test_taste(taste): assert taste == "mild"
        """,
        refusals=("test_taste[sharp]",),
    ),
    "native thread": fault(
        "all",
        """
        import ctypes
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
        def test_it_is_there(): assert libc.pthread_getcpuclockid(thread, ctypes.byref(ctypes.c_int())) == 0
        """,
    ),
    "random parameters": fault(
        "imports",
        """
        import random
        @SOME
        @pytest.mark.parametrize("key", ["drawn_" + "".join(random.choices("abcdef", k=20))])
        def test_key(key): pass
        """,
    ),
    "random parameters under env": fault(
        "env",
        """
        import random
        @pytest.mark.parametrize("key", ["drawn_" + "".join(random.choices("abcdef", k=20))])
        def test_key(key): pass
        """,
        """
        def pytest_collection_modifyitems(items):
            for item in items: item.user_properties.append(("hook", "yes"))
        """,
    ),
    "expected failure before the call": fault(
        "ranks",
        """
        @pytest.mark.xfail(run=False)
        def test_never(): pass
        """,
        "def pytest_runtest_logreport(report): note('reports', report.when, report.outcome)",
    ),
    "errors after the call": fault(
        "ranks",
        """
        import unittest
        @pytest.fixture
        def broken():
            yield
            raise OSError("because_teardown")
        def test_passes(broken): pass
        def test_skips(broken): pytest.skip("because_skipped")
        @pytest.mark.xfail
        def test_fails_as_expected(broken): assert 0
        class TestParts(unittest.TestCase):
            def test_one_part_fails(self):
                for part in range(2):
                    with self.subTest(part=part): assert part, "because_part"
            @pytest.mark.xfail(strict=True)
            def test_one_part_gives_up(self):
                with self.subTest(part=1): pytest.xfail("because_gave_up")
            def test_fails_after_its_part(self):
                with self.subTest(part=1): pass
                assert 0, "because_after"
        """,
        "def pytest_runtest_logreport(report): note('reports', report.nodeid, report.when, report.outcome)",
    ),
    "no forks without capture": fault(
        "imports",
        """
        from conftest import LOADED_BY
        @pytest.mark.parametrize("turn", [1, 2])
        def test_one_process_loaded_the_conftest(turn):
            first = os.path.join(os.path.dirname(os.getcwd()), "first")
            with open(first, "a+") as file:
                print(LOADED_BY, file=file)
                file.seek(0)
                assert len(set(file)) == 1
        """,
        "LOADED_BY = os.getpid()",
        args=("-s",),
    ),
    "import that hangs under env": fault(
        "env",
        """
        while "FLAVOUR" in os.environ:
            time.sleep(1)
        def test_unreached(): pass
        """,
        args=("--xla-timeout=1",),
        fails_with="timed out",
    ),
    "long id and a start that hangs": fault(
        "fresh",
        """
        @SOME
        @pytest.mark.parametrize("document", [1], ids=["word" * 150_000])
        def test_unreached(document): pass
        """,
        """
        while os.environ.setdefault("PYTEST_PID", str(os.getpid())) != str(os.getpid()):
            time.sleep(1)
        """,
        args=("--xla-timeout=1",),
        fails_with="timed out",
    ),
}
