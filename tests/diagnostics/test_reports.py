"""The text of each kind of failure. It is our interface, so it is pinned."""

import os
import pty
import re
import textwrap

import pytest

from pytest_xla_isolate._diagnostics import stacks
from pytest_xla_isolate._model.attempt import Dump
from tests.harness import Suite, until

SOURCE = r'''
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    def crash(): ctypes.PyDLL(None).strlen(0)
    def waits(): hang_in_c()
    @xla_isolated
    def test_crash(): print("so far"); crash()
    @xla_isolated
    def test_exit(): os._exit(0)
    @xla_isolated
    def test_killed(): os.kill(os.getpid(), signal.SIGKILL)
    @xla_isolated
    def test_worker():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(crash).result()
    @xla_isolated
    def test_crashes_a_worker_on_purpose():
        worker = multiprocessing.get_context("fork").Process(target=crash)
        worker.start(); worker.join()
        assert worker.exitcode == -signal.SIGSEGV
    @xla_spawn(5, timeout=3)
    def test_hang(xla_rank):
        if xla_rank != 3: waits()
        if not os.fork(): waits()
        os.wait()
    @xla_isolated
    def test_crash_handler_cannot_get_the_gil():
        threading.Thread(target=ctypes.CDLL(None).system, args=(b"sleep 0.2; kill -ABRT $PPID",)).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGABRT])
        hang_in_c()
    @xla_spawn(2, memory_limit="0.1 g")
    def test_memory(xla_rank): data = b"x" * 120_000_000 * xla_rank; hang()
    @xla_isolated(memory_limit="100MB")
    def test_families():
        for _ in range(3):
            if not os.fork(): data = b"x" * 60_000_000; os.fork(); hang()
        hang()
    @xla_isolated
    def test_lingering_worker():
        if not (pid := os.fork()): test_crash_handler_cannot_get_the_gil()
        os.waitpid(pid, 0)
    @xla_isolated(memory_limit="50MB", fresh=True)
    def test_not_charged_for_imports(): time.sleep(0.3)
    SHARED = b"x" * 150_000_000
    @xla_isolated(memory_limit="100MB")
    def test_not_charged_for_the_template(): SHARED.count(b"y"); time.sleep(0.3)
    @xla_isolated
    def test_known(): raise RuntimeError("INTERNAL: XRT memory handle not found: 42")
    @xla_isolated
    def test_quotes_a_known_error(): print("Check failed:", file=sys.stderr); assert not "XRT memory handle not found"
    @xla_isolated
    def test_libtpu():
        os.write(2, f"""*** SIGSEGV (@0x8), see go/stacktraces#s15 received by PID {os.getpid()} (TID 1) on cpu 1; stack trace: ***
    PC: @     0x7f01  (unknown)  torch_xla::tensor_methods::all_reduce()
        @     0x7f02        976  (unknown)
    E0101 coredump_hook.cc:447] RAW: Remote crash data gathering hook invoked.
    E0101 client.cc:269] RAW: Coroner client retries enabled
    """.encode())
        signal.signal(signal.SIGSEGV, signal.SIG_DFL); crash()
    @xla_spawn(8)
    def test_loud(xla_rank):
        for line in range(1000): print(xla_rank, line); print(line, xla_rank, file=sys.stderr)
        note("loud"); await_note("loud", 8); crash()
'''


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Suite(tmp_path_factory.mktemp("reports")) as suite:
        suite.write(SOURCE)
        yield suite.run()


def begins(text, expected):
    """Numbers of lines and processes vary, and "..." stands for the rest of a line."""
    pattern = (
        re.escape(textwrap.dedent(expected).strip()).replace(r"\.\.\.", ".*").replace(r"\#", r"\d+")
    )
    assert re.match(pattern, text), text


PINNED = {
    "crash": """
        SIGSEGV during call: the process was killed (Segmentation fault)

        Python stack (most recent call first):
          test_it.py:# in crash
            def crash(): ctypes.PyDLL(None).strlen(0)
          test_it.py:# in test_crash
            def test_crash(): print("so far"); crash()
        Native frames (most recent call first):
          ... [libc.so.6]
    """,
    "exit": "exit code 0 during call: the process left before the test finished",
    "killed": """
        SIGKILL during call: the process was killed (Killed)

        The kernel counted no kill for memory, so another process probably sent the SIGKILL.
    """,
    "worker": """
        SIGSEGV in a process that the test started (pid #)

        Python stack (most recent call first):
          test_it.py:# in crash
    """,
    "hang": """
        rank 3: timed out after 3 s during call

        Python stack (most recent call first):
          test_it.py:# in test_hang
            os.wait()
    """,
    "crash_handler_cannot_get_the_gil": "SIGABRT during call",
    "memory": """
        out of memory during call: over the memory_limit of 100 MB
        Peak memory added: rank 0 # MB; rank 1 # MB; together # MB.
    """,
    "families": "out of memory during call",
    "lingering_worker": "SIGABRT in a process that the test started",
    "known": """
        failed during call: RuntimeError: INTERNAL: XRT memory handle not found: 42
        Likely cause: the TPU was reset under a live client: 1-core and 8-core work shared a process.
          Evidence: RuntimeError: INTERNAL: XRT memory handle not found: 42
          Split them: @xla_isolated for the 1-core test, @xla_spawn(8) for the other.
    """,
    "libtpu": """
        SIGSEGV during call: the process was killed (Segmentation fault)
        Likely cause: CPU tensors reached a collective: the model was never moved to the device.
          Evidence: torch_xla::tensor_methods::all_reduce
          ...

        Native frames (most recent call first):
          torch_xla::tensor_methods::all_reduce
    """,
}

together = pytest.mark.xdist_group("reports")


@together
@pytest.mark.parametrize("name", PINNED)
def test_the_report_begins(run, name):
    begins(run.text(f"test_{name}"), PINNED[name])


@together
def test_what_follows(run):
    assert run.text("test_crash").endswith("Captured stdout:\n  so far")
    assert "failed during call: BrokenProcessPool" in run.text("test_worker")
    hang = run.text("test_hang")
    assert re.search(
        r"A process that it started, pid \d+:.*in waits.*ranks 0-2, 4: timed out", hang, re.S
    )
    assert not re.search("_pytest|pluggy|pytest_xla_isolate", hang)
    assert "Native frames" in hang or "pystack gave no" in hang
    assert "Coroner" not in run.text("test_libtpu")


@together
def test_no_alarm_without_cause(run):
    assert run.outcomes["test_crashes_a_worker_on_purpose"] == "passed"
    assert run.outcomes["test_not_charged_for_the_template"] == "passed"
    assert run.outcomes["test_not_charged_for_imports"] == "passed"
    assert "Likely" not in run.text("test_quotes_a_known_error")


@together
def test_a_report_is_bounded_and_says_where_the_rest_is(run):
    text = run.text("test_loud")
    assert text.count("\n") < 200
    with open(text.rpartition(" are in ")[2] + "/rank-7.stdout") as whole:
        assert len(whole.readlines()) == 1000


@pytest.mark.parametrize(
    ("group", "counter"),
    [
        ("0::/job", "sys/fs/cgroup/job/memory.events"),
        ("4:memory:/job", "sys/fs/cgroup/memory/memory.oom_control"),
        ("", "proc/vmstat"),
    ],
)
def test_a_kill_by_the_kernel(suite, group, counter):
    for name, text in {
        "proc/self/cgroup": group,
        "proc/vmstat": "oom_kill 7",
        counter: "oom 9\noom_kill 1",
    }.items():
        (suite.path / name).parent.mkdir(parents=True, exist_ok=True)
        (suite.path / name).write_text(text)
    suite.write(f"""
        from pytest_xla_isolate._process import kernel
        kernel.ROOT = Path.cwd()
        @xla_spawn(2)
        def test_it(xla_rank):
            if xla_rank: Path("{counter}").write_text("oom_kill 2"); os.kill(os.getpid(), signal.SIGKILL)
            hang()
    """)
    expected = """
        rank 1: out of memory during call: the kernel killed the process (SIGKILL)
        Peak resident memory, with shared pages: rank 0 # MB; rank 1 # MB.
    """
    begins(suite.run().text("test_it"), expected)


def hang_under(suite, tool, limits=""):
    """The report of a hang, with that program in pystack's place."""
    (suite.path / "pystack.py").write_text(textwrap.dedent(tool))
    suite.write(f"""
        from pytest_xla_isolate._process import snapshot
        snapshot._NATIVE_LIMITS = snapshot._NATIVE_LIMITS._replace({limits})
        @xla_isolated(timeout=1)
        def test_it(): hang_in_c()
    """)
    return suite.run("--full-trace").expect(test_it="failed").text("test_it")


@pytest.mark.parametrize(
    ("tool", "limits", "why"),
    [
        ("raise SystemExit(1)", "", "it exited and printed nothing"),
        ("print('Could not gather enough information\\nAdvice')", "", "it could not find the"),
        ("import os; os.kill(os.getpid(), 9)", "", "it died of signal 9"),
        ("import signal; signal.pause()", "still=0.3", "it stood still for 0.3 s"),
        ("while True: pass", "cpu=0.2", "it was not done after 0.2 s of CPU time"),
        ("while True: pass", "wall=0.3", "the machine is busy, and it got "),
    ],
)
def test_a_broken_dump_tool_costs_only_detail(suite, tool, limits, why):
    text = hang_under(suite, tool, limits)
    assert "in hang_in_c" in text
    assert "pluggy" in text
    assert f"pystack gave no native frames: {why}" in text


def test_a_dump_tool_that_gets_little_of_a_core_is_waited_for(suite):
    tool = """
        import sys, time
        end = time.monotonic() + 2.5
        while time.monotonic() < end: time.sleep(0.01); sum(range(100_000))
        print("Traceback for thread", sys.argv[-1])
        print('    (C) File "???", line 0, in Await() (/lib/libdevice.so)')
    """
    assert "Await [libdevice.so]" in hang_under(suite, tool)


def test_only_threads_are_taken_from_a_dump_of_python_3_14():
    dump = """
        Thread 0x00007f02 [pool (1)] (most recent call first):
          File "/a.py", line 2 in idle

        Current thread 0x00007f01 [python] (most recent call first):
          File "/a.py", line 5 in crash

        Current thread's C stack trace (most recent call first):
          Binary file "/bin/python", at _Py_DumpStack+0x4a [0x55c0]
    """
    threads = stacks.threads(Dump(stacks=textwrap.dedent(dump)), full=True)
    assert threads == [(True, (("/a.py", 5, "crash"),)), (False, (("/a.py", 2, "idle"),))]


def test_logs(suite):
    suite.write("""
        @pytest.mark.parametrize("x", ["../../out", "../../ out", "y" * 300])
        @xla_spawn(2)
        def test_it(x, xla_rank): print(x, xla_rank)
    """)
    assert suite.run("--xla-logs=logs").code == 0
    kept = sorted(path.read_text() for path in suite.path.glob("logs/*/rank-1.stdout"))
    assert kept == ["../../ out 1\n", "../../out 1\n", "y" * 300 + " 1\n"]
    unwritable = suite.run("--xla-logs=pytest.ini/logs")
    assert unwritable.code == 0
    assert "logs could not be kept" in unwritable.output


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_max_hangs(suite, workers):
    suite.write(
        "@pytest.mark.parametrize('i', range(9))\n@xla_isolated(timeout=0.2)\ndef test_it(i): hang()"
    )
    run = suite.run("--xla-max-hangs=2", "-p", "xdist", workers)
    assert (list(run.outcomes.values()), run.code != 0) == (["failed"] * 2, True)
    assert "--xla-max-hangs" in run.output


def test_a_slow_test_says_so_on_a_terminal(suite):
    suite.write("""
        from pytest_xla_isolate._controller import group
        group._SLOW = 0.1
        @xla_isolated(timeout=200)
        def test_it(): await_note("seen")
    """)
    screen, terminal = pty.openpty()
    run, shown = suite.start(popen={"stdout": terminal}), bytearray()
    os.set_blocking(screen, False)
    with open(screen, "rb", 0) as reader, open(terminal):
        until(
            lambda: shown.extend(reader.read() or b"") or b"its deadline is 200 s" in shown,
            "the notice",
        )
        suite.note("seen")
        run.wait().expect(test_it="passed")


def test_a_ranks_first_line_has_the_error_itself(suite):
    suite.write("""
        import json
        pytestmark = xla_spawn(2)
        def test_missing_fixture(index): pass
        def test_from_a_package(): json.loads("")
    """)
    run = suite.run().expect(test_missing_fixture="error", test_from_a_package="failed")
    assert "failed during setup: fixture 'index' not found\n" in run.text("test_missing_fixture")
    assert "failed during call: JSONDecodeError: Expecting" in run.text("test_from_a_package")


def test_the_whole_output_is_pointed_to_only_if_some_is_left_out(suite):
    suite.write("""
        pytestmark = xla_isolated
        def test_says_so(): print("3 lines left out"); segfault()
        def test_long(): print("line\\n" * 100); segfault()
        def test_wide(): print("x" * 1000); segfault()
        def test_deep(depth=30): test_deep(depth - 1) if depth else segfault()
    """)
    run = suite.run()
    pointed = {name for name in run.outcomes if "The whole output" in run.text(name)}
    assert pointed == {"test_long", "test_wide", "test_deep"}
