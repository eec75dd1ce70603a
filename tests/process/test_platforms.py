"""On another system the plugin loads, refuses to isolate, and runs tests with --xla-isolate=off.

A plugin that loads before ours imitates that system: its name, and what its Python lacks.
"""

import textwrap

import pytest

IMITATION = """
    # These choose their code by the real system.
    import asyncio, io, mmap, multiprocessing.util, psutil, select, socket, sysconfig
    from pathlib import Path
    sysconfig.get_config_vars()

    LACKS = {
        os: "sched_getaffinity memfd_create pidfd_open eventfd pipe2 O_PATH",
        signal: "SIGRTMIN SIGRTMAX",
        select: "epoll",
    }
    sys.platform = os.environ["PLATFORM"]
    if sys.platform == "win32":
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
        LACKS[os] += " fork register_at_fork setsid killpg pread pwrite O_DIRECTORY O_NOFOLLOW O_ACCMODE"
        LACKS[signal] += " SIGKILL SIGSTOP SIGCHLD SIGBUS SIGHUP SIGURG SIGUSR1 SIGUSR2"
        LACKS[select] += " poll"
        io._WindowsConsoleIO = type(None)  # pytest asks for it
        ctypes.PyDLL = ctypes.CDLL = None  # there is no library of the whole process
    for module, names in LACKS.items():
        for name in names.split():
            vars(module).pop(name, None)

    def hide_proc(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
            raise FileNotFoundError(arguments[0])
    sys.addaudithook(hide_proc)
    os.path.isdir = lambda path, real=os.path.isdir: not str(path).startswith("/proc") and real(path)
    Path.is_dir = lambda path, real=Path.is_dir: not str(path).startswith("/sys") and real(path)
"""
TESTS = """
    @xla_isolated(env={"MODE": "own"})
    def test_one(): note("ran", os.getpid(), os.environ["MODE"])
    @xla_spawn(2)
    def test_ranks(): note("ran")
    def test_plain(): assert sys.platform == os.environ["PLATFORM"]
"""


@pytest.fixture(params=["darwin", "win32"])
def platform(request, suite):
    header = "import ctypes, os, signal, sys\n"
    (suite.path / "imitation.py").write_text(header + textwrap.dedent(IMITATION))
    suite.env |= {"PLATFORM": request.param, "PYTEST_ADDOPTS": "-p imitation -p pytest_xla_isolate"}
    suite.write(TESTS)
    return request.param


def test_a_marked_test_is_an_error_that_names_the_way_out(suite, platform):
    run = suite.run().expect(test_one="error", test_ranks="error", test_plain="passed")
    assert f"only on Linux, and this is {platform}" in run.text("test_one")
    assert "--xla-isolate=off" in run.text("test_one")
    assert not suite.notes("ran")


def test_isolated_imports_are_a_usage_error(suite, platform):
    run = suite.run("--xla-isolate=imports")
    assert run.code == pytest.ExitCode.USAGE_ERROR, run.output
    assert f"only on Linux, and this is {platform}" in run.output


def test_off_runs_marked_tests_in_the_pytest_process(suite, platform):
    run = suite.run("--xla-isolate=off")
    run.expect(test_one="passed", test_ranks="skipped", test_plain="passed")
    assert suite.notes("ran") == [f"{run.process.pid} own"]
