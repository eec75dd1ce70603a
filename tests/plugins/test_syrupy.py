"""syrupy checks, writes and deletes what it does in plain pytest, and loses no snapshot."""

import signal

import pytest

from tests.harness import Suite, slow

pytestmark = pytest.mark.plugins

UPDATE = "--snapshot-update"
IMPORTS = "--xla-isolate=imports"
SHARED = "--xla-isolate=shared"
XDIST = ["-pxdist", "-n2"]
TESTS = """
from syrupy.extensions.json import JSONSnapshotExtension
VALUE = os.environ.get("VALUE", "one")

@MARK
@pytest.mark.parametrize("n", [1, 2])
def test_amber(snapshot, n):
    assert snapshot == [n, VALUE]
    assert snapshot(name="named", exclude=lambda prop, path: prop == "pid") == {"pid": os.getpid()}

@MARK
def test_json(snapshot): assert snapshot.use_extension(JSONSnapshotExtension) == {"v": VALUE}

def test_unmarked(snapshot): assert snapshot == VALUE

if "KEEP" in os.environ:
    @MARK
    def test_gone(snapshot):
        assert snapshot == 1
        assert snapshot.use_extension(JSONSnapshotExtension) == 2
"""
EXTENSION = """
from syrupy.extensions.amber import AmberSnapshotExtension

def extension():
    class Loud(AmberSnapshotExtension):
        def serialize(self, data, **_): return str(data).upper()
    return Loud

class Loud(extension()): pass
"""


def run(suite, *args, **env):
    return suite.run("-psyrupy", *args, **env)


def snapshots(suite):
    files = suite.path.glob("__snapshots__/**/*")
    return {file.name: file.read_text() for file in files if file.is_file()}


def life(suite, *args):
    """Write, check, mismatch, leave some unused, and update: what each step gives."""
    steps = []
    for more, env in [
        ([UPDATE], {"KEEP": "1"}),
        ([], {"KEEP": "1"}),
        ([], {"KEEP": "1", "VALUE": "two"}),
        ([], {}),
        ([UPDATE], {"VALUE": "two"}),
    ]:
        done = run(suite, *args, *more, **env)
        steps.append((done.code, done.outcomes, snapshots(suite)))
        print(done.output)
    return steps


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Suite(tmp_path_factory.mktemp("plain")) as suite:
        suite.write(TESTS.replace("@MARK", ""))
        steps = life(suite)
    assert [code for code, *_ in steps] == [0, 0, 1, 1, 0]
    assert [len(files) for *_, files in steps] == [3, 3, 3, 3, 2]
    return steps


@pytest.mark.parametrize(
    ("mark", "args"),
    [
        ("xla_isolated", []),
        ("xla_isolated", [IMPORTS]),
        slow("xla_isolated", ["--xla-jobs=2"]),
        slow("xla_isolated", XDIST),
        slow("xla_isolated(scope='module')", []),
        slow("xla_isolated(fresh=True)", []),
        ("xla_spawn(2)", []),
        ("xla_isolated", [SHARED]),
        ("pytest.mark.filterwarnings('default')", [SHARED, "--xla-jobs=2"]),
        slow("pytest.mark.filterwarnings('default')", [SHARED, *XDIST]),
    ],
    ids=str,
)
def test_the_life_of_snapshots(suite, plain, mark, args):
    suite.write(TESTS.replace("MARK", mark))
    assert life(suite, *args) == plain


LOUD = """
from loud import *
def test_a(snapshot): assert snapshot.use_extension({}) == os.environ["VALUE"]
"""


@pytest.mark.parametrize("mode", ["--xla-isolate=all", IMPORTS])
def test_an_extension_of_the_suites(suite, mode):
    suite.write(EXTENSION, name="loud")
    suite.write("import loud", name="conftest")
    suite.write(LOUD.format("Loud"))
    run(suite, mode, UPDATE, VALUE="quiet").expect(test_a="passed")
    assert "QUIET" in snapshots(suite)["test_it.ambr"]
    run(suite, mode, VALUE="Quiet").expect(test_a="passed")
    run(suite, mode, VALUE="other").expect(test_a="failed")


@pytest.mark.parametrize(
    ("made", "mode"), [("Loud", IMPORTS), ("extension()", "--xla-isolate=all")]
)
def test_an_extension_that_only_the_tests_process_has(suite, made, mode):
    suite.write(EXTENSION, name="loud")
    suite.write(LOUD.format(made))
    run(suite, UPDATE, VALUE="old").expect(test_a="passed")
    expected = snapshots(suite)
    refused = run(suite, mode, UPDATE, VALUE="new")
    assert refused.code == pytest.ExitCode.USAGE_ERROR
    assert "ERROR: syrupy needs the extension loud." in refused.output, refused.output
    assert snapshots(suite) == expected


MISHAP = """
@xla_isolated
def test_good(snapshot): assert snapshot == os.environ["VALUE"]

{mark}
def test_bad(snapshot, request):
    if os.environ["VALUE"] == "new":
        {body}
    assert snapshot == "precious"
"""
MISHAPS = {
    "crash": ("@xla_isolated", "segfault()"),
    "hang": ("@xla_isolated(timeout=1)", "hang()"),
    "refused": ("@xla_isolated(timeout='soon')", "pass"),
    "expected crash": ("@pytest.mark.xfail(raises=ProcessCrashed)\n@xla_isolated", "segfault()"),
    "expected hang": ("@pytest.mark.xfail(raises=ProcessHung)\n@xla_isolated(timeout=1)", "hang()"),
    "exit": ("@xla_isolated", "pytest.exit('enough')"),
    "ctrl-c": ("@xla_isolated", "note('ready'); hang()"),
}


@pytest.mark.parametrize(
    ("mishap", "args"),
    [(name, []) for name in MISHAPS] + [(name, XDIST) for name in ("crash", "hang", "refused")],
    ids=str,
)
def test_a_test_that_does_not_finish_loses_no_snapshot(suite, mishap, args):
    suite.write(MISHAP.format(mark="", body="pass"))
    run(suite, "--xla-isolate=off", UPDATE, VALUE="old")
    expected = snapshots(suite)["test_it.ambr"].replace("old", "new")
    mark, body = MISHAPS[mishap]
    suite.write(MISHAP.format(mark=mark, body=body))
    started = suite.start("-psyrupy", UPDATE, *args, VALUE="new")
    if mishap == "ctrl-c":
        suite.await_note("ready")
        started.process.send_signal(signal.SIGINT)
    assert started.wait().outcomes.get("test_bad") != "passed"
    assert snapshots(suite) == {"test_it.ambr": expected}, started.output
    assert "no snapshot was deleted" in started.output


@pytest.mark.parametrize("mode", [IMPORTS, SHARED])
def test_a_module_that_crashes_at_import_loses_no_snapshot(suite, mode):
    suite.write("def test_a(snapshot): assert snapshot == 1")
    suite.write(
        "'CRASH' in os.environ and segfault()\ndef test_b(snapshot): assert snapshot == 2",
        name="test_b",
    )
    run(suite, UPDATE)
    expected = snapshots(suite)
    for more in ([], ["--continue-on-collection-errors"]):
        assert run(suite, mode, UPDATE, *more, CRASH="1").code
        assert snapshots(suite) == expected


@pytest.mark.parametrize("args", [[], XDIST], ids=str)
def test_a_refused_run_deletes_nothing(suite, args):
    suite.write("@xla_isolated\ndef test_a(snapshot): assert snapshot == 1")
    run(suite, UPDATE).expect(test_a="passed")
    expected = snapshots(suite)
    refused = run(suite, UPDATE, "-ppytest-testmon", "--testmon", *args)
    assert refused.code == pytest.ExitCode.USAGE_ERROR, refused.output
    assert "ERROR: pytest-testmon" in refused.output
    assert snapshots(suite) == expected != {}


def test_a_rank_that_is_stopped_loses_no_snapshot(suite):
    suite.write("""
        @xla_spawn(2)
        def test_a(snapshot, xla_rank):
            if "FAIL" in os.environ:
                assert xla_rank
                wait_for_a_peer()
            assert snapshot == 1
    """)
    run(suite, UPDATE).expect(test_a="passed")
    expected = snapshots(suite)
    run(suite, UPDATE, FAIL="1").expect(test_a="failed")
    assert snapshots(suite) == expected != {}
