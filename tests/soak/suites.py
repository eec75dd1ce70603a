"""Writes the files of a round, and gives its command line."""

import json

CONFTEST = """\
import os
from pathlib import Path

def pytest_runtest_logfinish(nodeid):
    left = Path(os.environ["SUITE"], f"left-{nodeid.rpartition('::')[2]}.txt")
    if left.exists() and Path("/proc", left.read_text().strip(), "cwd").exists():
        with open(left.with_name("outlived.txt"), "a") as file:
            print(nodeid.rpartition("::")[2], file=file)

def pytest_configure(config):
    if hasattr(config, "workerinput"):
        os.environ.setdefault("WORKER", str(os.getpid()))
"""
SUPPORT = """
    def die(number):
        if number != signal.SIGKILL: signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        hang()
    def kill(pid):
        environment = Path(f"/proc/{pid}/environ").read_bytes().split(b"\\0")
        assert b"SUITE=" + os.environb[b"SUITE"] in environment, "not a process of this round"
        leave(detached=True)
        os.kill(pid, signal.SIGKILL)
        hang()
    def leave(detached):
        LEFT.append(subprocess.Popen(["sleep", "999"], close_fds=False, start_new_session=detached))
        note(f"left-{at.test}", LEFT[-1].pid)
    def flood():
        for name in os.listdir("/proc/self/fd"):
            if Path("/proc/self/fd", name).is_socket(): os.write(int(name), b"?" * 5000)
    def at(name, now):
        at.test, (phase, rank, fault) = name, PLAN[name]
        if now == phase and rank in (None, os.environ.get("RANK")): fault()
    def body(name):
        phase, rank, fault = PLAN[name]
        at(name, "call")
        if name in KNOCK_ON: hang()
        if phase == "graph":  # the other rank never joins, so this one is still inside
            threading.Timer(0.2, fault).start() if rank == os.environ["RANK"] else hang()
        work()
        note("ran", name)
    @pytest.fixture
    def inject(request):
        name = request.node.name
        at(name, "setup")
        if PLAN[name][0] == "exit": atexit.register(at, name, "exit")
        yield
        at(name, "teardown")
        if name in KNOCK_ON and PLAN[name][1] != os.environ["RANK"]: raise KeyError("a knock-on")
    @pytest.fixture(scope="session")
    @xla_prefork
    def model(): return ["built"]
    PLAN, KNOCK_ON, LEFT = {}, set(), []
"""
WORK = {
    None: "def work(): pass",
    "torch_xla": """
        import torch, torch_xla.core.xla_model as xm
        def work(): assert xm.all_reduce("sum", torch.ones(1, device="xla")).item() == RANKS
    """,
    "jax": """
        import jax, numpy
        from jax.experimental.multihost_utils import process_allgather
        def work(): assert process_allgather(numpy.array(1)).sum() == RANKS
    """,
}
OPTIONS = {
    "imports": ("--xla-isolate=imports", "--continue-on-collection-errors"),
    "shared": ("--xla-isolate=shared", "--continue-on-collection-errors"),
    "all": ("--xla-isolate=all",),
    "trace": ("--xla-trace=trace.json",),
    "debug": ("--debug=debug.log",),
    "cache": ("--xla-cache=cache",),
    "predict": ("--xla-predict=precision",),
    "simulated": ("--xla-simulate=v4-8",),
    "jobs": ("--xla-jobs=3",),
    "xdist": ("-p", "xdist", "-n2", "--max-worker-restart=999"),
    "fresh": ("--xla-start=fresh",),
}


def options(round_):
    chosen = [option for name in sorted(round_.features) for option in OPTIONS.get(name, ())]
    waits = {test.phase for test in round_.tests.values() if test.fault.says == "timed out"}
    if "shared" in round_.features and "import" in waits:  # a file's rule does not limit that
        chosen.append("--xla-timeout=20")
    return [*chosen, "--xla-rules=rules.toml"]


def keywords(round_, test):
    features = round_.features
    given = {"nprocs": 2} if "ranks" in features else {} if "all" in features else {"devices": 1}
    if "env" in features:
        given["env"] = {"FLAVOUR": "sharp"}
    if "ranks" in features and round_.framework:
        given["framework"] = round_.framework
    if "scope" in features and not test.alone:
        given["scope"] = "module"
    elif "shared" in features and not test.script:
        given["scope"] = "function" if test.alone else "session"
    if test.fault.says == "timed out":
        given["timeout"] = 8 if round_.framework or "fresh" in features else 2
    return given


def source(name, test, marker):
    lines = [
        f"def fault(): {test.fault.code}",
        f"PLAN[{name!r}] = {test.phase!r}, {test.rank!r}, fault",
        *[f"KNOCK_ON.add({name!r})"] * test.knock_on,
    ]
    if test.script:
        return [*lines, f"atexit.register(at, {name!r}, 'exit')", f"body({name!r})"]
    fixtures = ["inject", *["model"] * test.prefork]
    if test.phase == "prefork":
        fixtures.append(f"of_{name}")
        lines += ["@pytest.fixture(scope='module')", "@xla_prefork"]
        lines.append(f"def of_{name}(): at({name!r}, 'prefork')")
    lines.append(f"at({name!r}, 'import')")
    return [*lines, marker, f"def {name}({', '.join(fixtures)}): body({name!r})"]


def write(suite, round_):
    """A script, and a test that meets its fault at import, has a file of its own."""
    files, rules = {"test_it": []}, []
    for name, test in round_.tests.items():
        given, marker = keywords(round_, test), ""
        file = name if test.script or test.phase == "import" else "test_it"
        if file == name:
            rules.append({"match": f"{name}.py", "script": test.script, **given})
        elif given and "rules" in round_.features:
            rules.append({"match": f"test_it.py::{name}", **given})
        elif given:
            marker = f"@{'xla_spawn' if 'nprocs' in given else 'xla_isolated'}(**{given})"
        files.setdefault(file, []).extend(source(name, test, marker))
    for file, lines in files.items():
        top = SUPPORT, WORK[round_.framework], f"RANKS = {round_.ranks}"
        suite.write(*top, "\n".join(lines), name=file)
    (suite.path / "conftest.py").write_text(CONFTEST)
    with (suite.path / "rules.toml").open("w") as file:
        for rule in rules:
            print("[[rule]]", *assignments(rule), sep="\n", file=file)


def assignments(table):
    for key, value in table.items():
        is_a_table = isinstance(value, dict)
        yield f"{key} = " + (
            f"{{{', '.join(assignments(value))}}}" if is_a_table else json.dumps(value)
        )
