"""A fork shows a suite what a new interpreter would, or else its step is not cached."""

import os
import random
import sys

import pytest

DRAW = """
    import random
    IMPORTER = os.getpid()
    @xla_spawn(2, {keywords})
    def test_{name}(): note("{name}", random.random(), os.getpid() != IMPORTER)
    @pytest.mark.parametrize("n", range(2))
    @xla_isolated({keywords})
    def test_{name}_alone(n): note("{name}_alone", random.random(), os.getpid() != IMPORTER)
"""


def write(suite, name, top="", keywords=""):
    source = DRAW.format(name=name, keywords=keywords)
    suite.write("import random", top, source, name=f"test_{name}")


def values(suite, name):
    return [float(line.split()[0]) for line in suite.notes(name)]


def forked(suite, name):
    [answer] = {line.split()[1] for line in suite.notes(name)}
    return answer == "True"


def nth(seed, index=0):
    generator = random.Random(seed)
    return [generator.random() for _ in range(index + 1)][-1]


def passes(suite, *args):
    run = suite.run(*args)
    assert run.code == 0, run.output
    return run.output


@pytest.mark.parametrize("keywords", ["", "env={'A': 1}"])
def test_a_seed_reaches_its_own_file_only(suite, keywords):
    (suite.path / "helper.py").write_text("import random\nrandom.seed(5)\nVALUE = 1")
    tops = {
        "a": "random.seed(0)",
        "b": "from random import seed; seed(0)",
        "c": "",
        "d": "random.seed(0); random.random()",
        "f": "saved = random.getstate(); random.seed(1); random.random(); random.setstate(saved)",
        "g": "import helper",
        "h": "from random import choice; OWN = [random.Random(3)]; choice(OWN * 9)",
        "i": "from helper import VALUE",
        "j": "import test_a",
    }
    for name, top in tops.items():
        write(suite, name, top, keywords)
    assert "themselves" not in passes(suite)
    seeded = {"a": nth(0), "b": nth(0), "d": nth(0, 1), "g": nth(5), "i": nth(5), "j": nth(0)}
    for name in tops:
        assert forked(suite, f"{name}_alone")
        drawn = values(suite, name) + values(suite, f"{name}_alone")
        assert set(drawn) == {seeded[name]} if name in seeded else len(set(drawn)) == 4, name


def test_a_conftests_seed_reaches_the_files_below_it(suite):
    (suite.path / "conftest.py").write_text("import random\nrandom.seed(4)")
    (suite.path / "inner").mkdir()
    (suite.path / "inner/conftest.py").write_text("import random\nrandom.seed(6)")
    write(suite, "z")
    (suite.path / "test_z.py").rename(suite.path / "inner/test_z.py")
    for name, top in {"a": "random.seed(0)", "b": "", "c": "random.random()"}.items():
        write(suite, name, top)
    assert "seeded random, or drew from a seed" in passes(suite)
    for name, value in {"a": nth(0), "b": nth(4), "c": nth(4, 1), "z": nth(6)}.items():
        assert values(suite, name) + values(suite, f"{name}_alone") == [value] * 4, name
        assert forked(suite, f"{name}_alone"), name


def test_a_seed_for_the_whole_run_costs_no_import(suite):
    (suite.path / "conftest.py").write_text("import random\nrandom.seed(4)")
    for name in "ab":
        write(suite, name)
    assert "cannot be forked" not in passes(suite)
    assert values(suite, "a_alone") + values(suite, "b_alone") == [nth(4)] * 4


def test_tests_that_share_a_process_share_its_generator(suite):
    suite.write("""
        import random
        random.seed(2)
        @pytest.mark.parametrize("i", "12")
        @xla_isolated(scope="module")
        def test_it(i): note("drawn", random.random())
    """)
    passes(suite)
    assert values(suite, "drawn") == [nth(2), nth(2, 1)]


@pytest.mark.parametrize("tests", [1, 3])
@pytest.mark.parametrize("mode", ["marked", "imports"])
def test_ranks_share_nothing_that_the_suites_files_make(suite, mode, tests):
    made = "import random, tempfile\nMADE = random.Random().random(), time.time_ns(), tempfile.mkdtemp()"
    suite.write(made, name="conftest")
    suite.write(
        made,
        f"""
        import conftest
        @pytest.mark.parametrize("n", range({tests}))
        @xla_spawn(4)
        def test_it(n): note(f"made{{n}}", *MADE, *conftest.MADE, hash("weight"))
        """,
    )
    assert suite.run(f"--xla-isolate={mode}", PYTHONHASHSEED=None).code == 0
    for n in range(tests):
        columns = zip(*map(str.split, suite.notes(f"made{n}")), strict=True)
        assert [len(set(column)) for column in columns] == [4] * 6 + [2]


def test_ranks_keep_a_hash_seed_that_the_user_has_fixed(suite):
    suite.write("@xla_spawn(2)\ndef test_it(): assert os.environ['PYTHONHASHSEED'] == '77'")
    suite.run(PYTHONHASHSEED="77").expect(test_it="passed")


@pytest.mark.parametrize(
    ("imports", "variable"), [(2, "UNRELATED"), (2 + 4, "READ_BY_THE_LIBRARY")]
)
def test_ranks_share_a_library_unless_the_file_sets_what_it_reads(suite, imports, variable):
    installed = suite.path / "site-packages"
    installed.mkdir()
    suite.write(
        "note('library'); SEEN = os.environ.get('READ_BY_THE_LIBRARY')", name="site-packages/heavy"
    )
    suite.write(f"""
        os.environ["{variable}"] = "1"
        import heavy
        @pytest.mark.parametrize("n", range(2))
        @xla_spawn(4)
        def test_it(n): assert heavy.SEEN == os.environ.get("READ_BY_THE_LIBRARY")
    """)
    path = os.pathsep.join([str(installed), *sys.path])
    assert suite.run(PYTHONPATH=path, PYTHONHASHSEED=None).code == 0
    assert len(suite.notes("library")) == 1 + imports  # in pytest, for each hash seed, in each rank


SHARED = {
    "lock": ("multiprocessing.Lock()", "made a multiprocessing lock"),
    "value": ("multiprocessing.RawValue('i')", "made shared memory"),
    "mmap": ("mmap.mmap(-1, 1)", "made shared memory"),
    "pipe": ("os.pipe()", "opened a pipe"),
    "socket": ("socket.socketpair()", "opened a socket"),
    "manager": ("multiprocessing.Manager()", "started the process 'SyncManager"),
    "flock": ("open('f', 'w'); fcntl.flock(X, fcntl.LOCK_SH)", "locked /"),
    "both": ("open('both', 'w+')", "opened /"),
    "handler": ("atexit.register(lambda: None)", "registered the exit handler <lambda>"),
    "finalizer": (
        "__import__('weakref').finalize(os, note, 'end')",
        "registered the exit handler note",
    ),
    "native": (
        "ctypes.CDLL(None); X.pthread_create(ctypes.byref(ctypes.c_ulong()), None, X.pause, None)",
        "started the native thread",
    ),
    "sqlite": ("sqlite3.connect('db'); X.execute('pragma user_version')", "opened /"),
}


def test_what_forks_would_share_is_named(suite):
    test = "PID = os.getpid()\n@pytest.mark.parametrize('n', 'ab')\n@xla_isolated\ndef test_{}(n): assert (os.getpid() == PID) is {}"
    for name, (source, _) in SHARED.items():
        top = f"import fcntl, mmap, multiprocessing, socket, sqlite3\nX = {source}"
        suite.write(top, test.format(name, True), name=f"test_{name}")
    suite.write(test.format("other", False), name="test_other")
    output = passes(suite)
    for name, (_, says) in SHARED.items():
        assert f"test_{name}.py {says}" in output


def test_a_directory_of_packages_is_not_taken_for_installed_ones(suite):
    (suite.path / "our-packages").mkdir()
    suite.write(
        """
        atexit.register(lambda: os._exit(3) if LEFT else None)
        LEFT = []
        @xla_isolated
        def test_it(): LEFT.append(1)
        """,
        name="our-packages/test_it",
    )
    suite.run().expect(test_it="failed")


def test_a_lock_in_a_conftest_is_not_left_held(suite):
    (suite.path / "conftest.py").write_text("import multiprocessing\nL = multiprocessing.Lock()")
    suite.write("""
        from conftest import L
        @xla_isolated
        def test_dies(): L.acquire(); os.abort()
        @xla_isolated
        def test_next(): assert L.acquire(block=False)
    """)
    run = suite.run().expect(test_dies="failed", test_next="passed")
    assert run.text("test_dies").startswith("SIGABRT during call")


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_what_plugins_and_logs_open_does_not_prevent_a_fork(suite, workers):
    (suite.path / "data").write_text("content")
    suite.write("""
        import hypothesis, logging.handlers, multiprocessing
        HANDLERS = logging.FileHandler("log", "a+"), logging.handlers.SysLogHandler(("127.0.0.1", 9))
        multiprocessing.Lock()
        PID, RAW = os.getpid(), os.open("data", os.O_RDONLY)
        @pytest.mark.parametrize("n", range(2))
        @xla_isolated
        def test_it(n): assert os.getpid() != PID and os.read(RAW, 9) == b"content"
    """)
    plugins = ("-p", "xdist", "-p", "rerunfailures", "-p", "pytest_cov", "--cov=.")
    assert "import" not in passes(suite, *plugins, "--log-file=all.log", workers)


def test_plain_tests_see_no_trace_of_the_watch(suite):
    suite.write("""
        import random
        random.seed(3)
        AT_IMPORT = random.seed, random.Random.seed
        def test_it():
            assert AT_IMPORT[0].__self__ and not hasattr(AT_IMPORT[1], "__wrapped__")
            assert "pytest_xla_isolate" not in str(sys.meta_path)
            assert random.random() == random.Random(3).random()
    """)
    suite.run().expect(test_it="passed")


@pytest.mark.xla
def test_torch_and_numpy(suite):
    tops = {
        "a": "import torch._dynamo, torch_xla.distributed.parallel_loader, sympy, requests",
        "b": "torch.manual_seed(0); np.random.seed(0); OWN = np.random.default_rng(1)",
        "c": "torch.manual_seed(0); np.random.seed(0); OWN = np.random.RandomState(1)",
        "d": "with torch.random.fork_rng(devices=[]): torch.manual_seed(1); torch.rand(1)",
        "e": "torch.default_generator.manual_seed(3); np.random.seed(3)",
        "f": "X = torch.nn.Linear(4, 1), np.random.rand()",
    }
    test = """
        IMPORTER = os.getpid()
        @pytest.mark.parametrize("n", range(2))
        @xla_isolated
        def test_{0}(n):
            assert os.getpid() != IMPORTER or torch.__version__ < "2.7"
            note("{0}", torch.rand(1, dtype=torch.double).item(), np.random.rand())
    """
    for name, top in tops.items():
        suite.write("import numpy as np", top, test.format(name), name=f"test_{name}", xla=True)
    passes(suite)
    for name in tops:
        drawn = set(" ".join(suite.notes(name)).split())
        assert len(drawn) == (2 if name in "bce" else 4), name
    assert suite.notes("b") == suite.notes("c")
