"""A fork shows a suite what a new interpreter would, or the module gets new interpreters."""

import random

import pytest

DRAW = """
    import random
    IMPORTER = os.getpid()
    @xla_spawn(2, {keywords})
    def test_{name}(): note("{name}", random.random(), os.getpid() != IMPORTER)
    @xla_isolated({keywords})
    def test_{name}_alone(): note("{name}_alone", random.random(), os.getpid() != IMPORTER)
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
        "e": "random.seed(1); random.seed()",
        "f": "saved = random.getstate(); random.seed(1); random.random(); random.setstate(saved)",
        "g": "import helper",
        "h": "from random import choice; OWN = [random.Random(3)]; random.seed()",
        "i": "from helper import VALUE",
        "j": "import test_a",
    }
    for name, top in tops.items():
        write(suite, name, top, keywords)
    assert "import" not in passes(suite)
    seeded = {"a": nth(0), "b": nth(0), "d": nth(0, 1), "g": nth(5), "i": nth(5), "j": nth(0)}
    for name in tops:
        assert forked(suite, name)
        drawn = values(suite, name) + values(suite, f"{name}_alone")
        assert set(drawn) == {seeded[name]} if name in seeded else len(set(drawn)) == 3, name


def test_a_conftests_seed_reaches_the_files_below_it(suite):
    (suite.path / "conftest.py").write_text("import random\nrandom.seed(4)")
    (suite.path / "inner").mkdir()
    (suite.path / "inner/conftest.py").write_text("import random\nrandom.seed(6)")
    write(suite, "z")
    (suite.path / "test_z.py").rename(suite.path / "inner/test_z.py")
    for name, top in {"a": "random.seed(0)", "b": "", "c": "random.random()"}.items():
        write(suite, name, top)
    assert "test_c.py shares a seed for random" in passes(suite)
    for name, value in {"a": nth(0), "b": nth(4), "c": nth(4, 1), "z": nth(6)}.items():
        assert values(suite, name) == [value] * 2, name
        assert forked(suite, name), name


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


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("X = random.random()", "test_a.py drew from random without a seed"),
        ("X = random.Random()", "helper.py holds the unseeded generator X"),
    ],
)
def test_unseeded_values_from_an_import_cost_only_its_ranks_their_fork(suite, source, says):
    (suite.path / "helper.py").write_text(f"import random\n{source}")
    for name, top in {"a": "import helper", "b": "", "c": "import helper"}.items():
        write(suite, name, top)
    assert says in passes(suite)
    assert [forked(suite, name) for name in "abc"] == [False, True, False]
    assert all(forked(suite, f"{name}_alone") for name in "abc")


def test_an_unseeded_generator_is_found_inside_other_values(suite):
    sources = [
        "X = random.Random().random",
        "X = {'a': [random.Random()]}",
        "def X(rng=random.Random()): pass",
        "class C: pass\nX = C(); X.rng = random.Random()",
    ]
    for n, source in enumerate(sources):
        (suite.path / f"helper_{n}.py").write_text(f"import random\n{source}")
        suite.write(f"import helper_{n}\n@xla_spawn(2)\ndef test_{n}(): pass", name=f"test_{n}")
    output = passes(suite)
    for n in range(len(sources)):
        assert f"helper_{n}.py holds the unseeded generator X" in output


def test_a_draw_that_only_a_new_fork_server_sees(suite):
    write(suite, "a", "if 'A' in os.environ: random.random()", "env={'A': 1}")
    assert "drew from random" in passes(suite)
    assert not forked(suite, "a")
    assert forked(suite, "a_alone")


SHARED = {
    "lock": ("multiprocessing.Lock()", "made a multiprocessing lock"),
    "value": ("multiprocessing.RawValue('i')", "made shared memory"),
    "mmap": ("mmap.mmap(-1, 1)", "made shared memory"),
    "pipe": ("os.pipe()", "opened a pipe"),
    "socket": ("socket.socketpair()", "opened a socket"),
    "manager": ("multiprocessing.Manager()", "started the process 'SyncManager"),
    "flock": ("open('f', 'w'); fcntl.flock(X, fcntl.LOCK_SH)", "locked /"),
    "both": ("open('both', 'w+')", "opened /"),
    "sqlite": ("sqlite3.connect('db'); X.execute('pragma user_version')", "opened /"),
}


def test_what_forks_would_share_is_named(suite):
    test = "PID = os.getpid()\n@xla_isolated\ndef test_{}(): assert (os.getpid() == PID) is {}"
    for name, (source, _) in SHARED.items():
        top = f"import fcntl, mmap, multiprocessing, socket, sqlite3\nX = {source}"
        suite.write(top, test.format(name, True), name=f"test_{name}")
    suite.write(test.format("other", False), name="test_other")
    output = passes(suite)
    for name, (_, says) in SHARED.items():
        assert f"test_{name}.py {says}" in output


def test_a_lock_in_a_conftest_is_not_left_held(suite):
    (suite.path / "conftest.py").write_text("import multiprocessing\nL = multiprocessing.Lock()")
    suite.write("""
        from conftest import L
        @xla_isolated
        def test_dies(): L.acquire(); os.abort()
        @xla_isolated
        def test_next(): assert L.acquire(block=False)
    """)
    suite.run().expect(test_dies="failed", test_next="passed")


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_what_plugins_and_logs_open_does_not_prevent_a_fork(suite, workers):
    (suite.path / "data").write_text("content")
    suite.write("""
        import hypothesis, logging.handlers, multiprocessing
        HANDLERS = logging.FileHandler("log", "a+"), logging.handlers.SysLogHandler(("127.0.0.1", 9))
        multiprocessing.Lock()
        PID, RAW = os.getpid(), os.open("data", os.O_RDONLY)
        @xla_spawn(2)
        def test_it(): assert os.getpid() != PID and os.read(RAW, 9) == b"content"
    """)
    plugins = ("-p", "xdist", "-p", "rerunfailures", "-p", "pytest_cov", "--cov=.")
    assert "import" not in passes(suite, *plugins, "--log-file=all.log", workers)


def test_plain_tests_see_no_trace_of_the_watch(suite):
    suite.write("""
        import random
        random.seed(3)
        def test_it():
            assert random.seed.__self__ and not hasattr(random.Random.seed, "__wrapped__")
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
        "f": "torch.manual_seed(0); torch.seed(); OWN = torch.default_generator, torch.Generator()",
    }
    test = """
        IMPORTER = os.getpid()
        @xla_spawn(2)
        def test_{0}():
            assert os.getpid() != IMPORTER or torch.__version__ < "2.7"
            note("{0}", torch.rand(1, dtype=torch.double).item(), np.random.rand())
    """
    for name, top in tops.items():
        suite.write("import numpy as np", top, test.format(name), name=f"test_{name}", xla=True)
    asks = """
        from pytest_xla_isolate._config.state import FORK_SAFETY
        def test_{}(request):
            safety = request.config.stash[FORK_SAFETY]
            assert safety.objection(__file__, ranks=True).final
            assert not safety.objection(__file__, ranks=False)
    """
    unseeded = {
        "v": "torch.Generator(); X.seed()",
        "w": "[np.random.default_rng().normal]",
        "x": "torch.nn.Linear(4, 1)",
        "y": "np.random.default_rng()",
        "z": "np.random.RandomState()",
    }
    for name, source in unseeded.items():
        top = f"import numpy as np\nX = {source}"
        suite.write(top, asks.format(name), name=f"test_{name}", xla=True)
    passes(suite)
    for name in tops:
        drawn = set(" ".join(suite.notes(name)).split())
        assert len(drawn) == (2 if name in "bce" else 4), name
    assert suite.notes("b") == suite.notes("c")
