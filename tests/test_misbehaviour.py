"""One table of misbehaving tests and their verdicts, run in every mode."""

import re
import textwrap
from typing import NamedTuple

import pytest

from .harness import Suite


class Case(NamedTuple):
    body: str
    outcome: str
    says: str = ""  # a pattern for the report
    keywords: str = ""
    marks: str = ""
    fixtures: str = ""


DEADLINE = "timeout=SECONDS"
CASES = {
    "passes": Case("pass", "passed"),
    "asserts": Case("assert [1, 2] == [1, 3]", "failed", "At index 1 diff"),
    "skips": Case("pytest.skip('not' + ' now')", "skipped", "not now"),
    "xfails": Case("assert 0", "xfailed", marks="xfail"),
    "xpasses": Case("pass", "failed", "XPASS", marks="xfail(strict=True)"),
    "segfault": Case("segfault()", "failed", r"SIGSEGV during call.*in segfault"),
    "last_words": Case(r"os.write(2, b'by' + b'e \xff'); os.abort()", "failed", "SIGABRT.*bye"),
    "sigkill": Case("os.kill(os.getpid(), 9)", "failed", "SIGKILL during call"),
    "kills_its_group": Case("os.killpg(0, signal.SIGTERM)", "failed", "SIGTERM during call"),
    "exit_0": Case("os._exit(0)", "failed", "exit code 0 during call"),
    "c_exit": Case("ctypes.CDLL(None).exit(7)", "failed", "exit code 7 during call"),
    "sys_exit": Case("sys.exit(0)", "failed", "SystemExit"),
    "execs": Case("os.execvp('true', ['true'])", "failed", "exit code 0 during call"),
    "interrupts": Case("raise KeyboardInterrupt", "failed", "KeyboardInterrupt"),
    "closes_all": Case("os.closerange(3, 4096)", "failed", "descriptor"),
    "floods_all": Case("flood()", "failed", "wrote to the descriptor"),
    "in_setup": Case("pass", "failed", "SIGSEGV during setup", fixtures="bad_setup"),
    "in_teardown": Case("pass", "failed", "SIGSEGV during teardown", fixtures="bad_teardown"),
    "asserts_then_dies": Case(
        "assert 4 == 5", "failed", "(?=.*SIGSEGV).*4 == 5", fixtures="bad_teardown"
    ),
    "skips_then_dies": Case("pytest.skip()", "failed", "SIGSEGV", fixtures="bad_teardown"),
    "handler_exits": Case("atexit.register(os._exit, 1)", "failed", "exit code 1 at exit"),
    "handler_logs": Case(
        "import logging; atexit.register(os._exit, 1); atexit.register(logging.error, 'la' + 'te')",
        "failed",
        "exit code 1 at exit.*ERROR:root:late",
    ),
    "handler_crashes": Case("atexit.register(segfault)", "failed", "SIGSEGV at exit.*in segfault"),
    "c_handler_aborts": Case("abort_in_a_c_handler()", "failed", "SIGABRT at exit"),
    "plain_xfail": Case("segfault()", "failed", "SIGSEGV", marks="xfail"),
    "wide_xfail": Case("segfault()", "failed", "SIGSEGV", marks="xfail(raises=Exception)"),
    "wrong_xfail": Case("segfault()", "failed", "SIGSEGV", marks="xfail(raises=ProcessHung)"),
    "false_xfail": Case(
        "segfault()", "failed", "SIGSEGV", marks="xfail(False, reason='', raises=ProcessCrashed)"
    ),
    "known_crash": Case("segfault()", "xfailed", marks="xfail(raises=ProcessCrashed)"),
    "known_late_crash": Case(
        "atexit.register(os.abort)", "xfailed", marks="xfail(raises=ProcessCrashed, strict=True)"
    ),
    "fork_returns": Case("if os.fork(): os.wait(); os._exit(0)", "failed", "exit code 0"),
    "detaches": Case("subprocess.Popen(['sleep', '999'], start_new_session=True)", "passed"),
    "hangs": Case("hang()", "failed", "timed out after SECONDS s during call.*in hang", DEADLINE),
    "hangs_in_c": Case(
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); hang_in_c()",
        "failed",
        "timed out.*in hang_in_c",
        DEADLINE,
    ),
    "hangs_at_exit": Case(
        "threading.Thread(target=hang).start()", "failed", "timed out.* at exit.*in hang", DEADLINE
    ),
    "stops": Case("os.kill(os.getpid(), signal.SIGSTOP)", "failed", "timed out", DEADLINE),
    "plain_xfail_hang": Case("hang()", "failed", "timed out", DEADLINE, marks="xfail"),
    "known_hang": Case("hang()", "xfailed", "", DEADLINE, marks="xfail(raises=ProcessHung)"),
}

AT_EXIT = re.compile("atexit|handler|Thread")
SUPPORT = """
    @pytest.fixture
    def bad_setup(): segfault()
    @pytest.fixture
    def bad_teardown():
        yield
        segfault()
    def abort_in_a_c_handler():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.abort, None, None)
    def flood():
        for name in os.listdir("/proc/self/fd"):
            if Path("/proc/self/fd", name).is_socket(): os.write(int(name), b"?" * 100)
"""

# The marker, and the options.
MODES = {
    "fork": ("xla_isolated(", []),
    "fresh": ("xla_isolated(", ["--xla-start=fresh"]),
    "reused": ("xla_isolated(scope='module', ", []),
    "ranks": ("xla_spawn(2, ", []),
    "imports": ("xla_isolated(", ["--xla-isolate=imports"]),
    "xdist": ("xla_isolated(", ["-p", "xdist", "-n2"]),
}
# A deadline also covers the start of a new interpreter, on a busy machine.
SECONDS = dict.fromkeys(MODES, 3) | {"fresh": 12}


@pytest.fixture(
    scope="module", params=[pytest.param(m, marks=pytest.mark.xdist_group(m)) for m in MODES]
)
def run(request, tmp_path_factory):
    marker, options = MODES[request.param]
    tests = [
        f"@pytest.mark.{case.marks}\n" * bool(case.marks)
        + f"@{marker}{case.keywords})\ndef test_{name}({case.fixtures}):\n"
        + textwrap.indent(case.body, "    ")
        # A shared process's exit is its last test's, so have each such case be the last.
        + f"\n@xla_isolated\ndef test_after_{name}(): pass"
        * ("scope" in marker and bool(AT_EXIT.search(case.body)))
        for name, case in CASES.items()
    ]
    with Suite(tmp_path_factory.mktemp(request.param)) as suite:
        suite.write(SUPPORT, f"SECONDS = {SECONDS[request.param]}", *tests)
        return suite.run(*options)


@pytest.mark.parametrize("name", CASES)
def test_verdict(run, name, request):
    text = run.text(f"test_{name}")
    assert run.outcomes[f"test_{name}"] == CASES[name].outcome, text
    seconds = SECONDS[request.node.callspec.params["run"]]
    assert re.search(CASES[name].says.replace("SECONDS", str(seconds)), text, re.DOTALL), text


def test_each_test_has_one_verdict(run):
    assert len([case for case in run.cases if "_after_" not in case.get("name")]) == len(CASES)
    assert run.code == 1
