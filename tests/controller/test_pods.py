"""Several pytest runs on loopback, as the hosts of a slice."""

import signal
import socket

import psutil
import pytest

from pytest_xla_isolate._devices import topology
from pytest_xla_isolate._model import hosts
from pytest_xla_isolate._pod import remote
from tests.pods import free_port, start

THREE = ",".join(["127.0.0.1"] * 3)


def test_every_host_has_the_same_verdicts(suite):
    suite.write("""
        pytestmark = xla_spawn(timeout=0)
        def test_ranks(xla_rank, xla_world_size):
            note("ranks", xla_rank, xla_world_size, os.environ["LOCAL_RANK"])
            note("port", os.environ["MASTER_PORT"])
        def test_crash(xla_rank): segfault() if xla_rank == 2 else hang()
        def test_fails_at_exit(xla_rank): xla_rank == 1 and atexit.register(os.abort)
        @xla_spawn(timeout=2)
        def test_hang(xla_rank): time.sleep(999) if xla_rank == 1 else hang()
        def test_all_skip(): pytest.skip("no")
        @pytest.mark.skipif(os.environ["HOST"] == "1", reason="odd")
        def test_one_skips(): hang()
        @pytest.mark.xfail
        def test_xfail(xla_rank): assert xla_rank; wait_for_a_peer()
        @pytest.mark.xfail(raises=ValueError)
        def test_xfail_then_crash(xla_rank):
            if xla_rank == 0: raise ValueError
            if xla_rank == 2: time.sleep(2); segfault()
        @xla_spawn(timeout=3)
        @pytest.mark.xfail
        def test_xfail_then_hang(xla_rank): xla_rank or atexit.register(hang); assert xla_rank
        def test_same_line(xla_rank):
            signal.signal(signal.SIGRTMAX, signal.SIG_IGN)
            note("ready"); await_note("ready", 3)
            raise KeyError("odd" + " one" if xla_rank == 2 else "usual")
        @xla_spawn(4)
        def test_too_many(): pass
        @xla_isolated
        def test_alone(): assert os.environ["TPU_WORKER_HOSTNAMES"] == "localhost"
    """)
    runs = [run.wait() for run in start(suite, "", "", "")]
    for run in runs:
        run.expect(
            test_ranks="passed",
            test_crash="failed",
            test_fails_at_exit="failed",
            test_hang="failed",
            test_all_skip="skipped",
            test_one_skips="failed",
            test_xfail="xfailed",
            test_xfail_then_hang="failed",
            test_same_line="failed",
            test_xfail_then_crash="failed",
            test_too_many="skipped",
            test_alone="passed",
        )
        assert all(
            run.text(name) == runs[0].text(name)
            for name in run.outcomes
            if run.outcomes[name] == "failed"
        )
    assert sorted(suite.notes("ranks")) == ["0 3 0", "1 3 0", "2 3 0"]
    assert len(set(suite.notes("port"))) == 1
    assert runs[0].text("test_crash").startswith("host 2 (127.0.0.1): rank 2: SIGSEGV during call")
    assert runs[0].text("test_same_line").count("def test_same_line") == 2
    assert runs[0].text("test_hang").startswith("host 1 (127.0.0.1): rank 1: timed out")
    assert (
        runs[0].text("test_one_skips").startswith("host 1 (127.0.0.1): skipped, while other hosts")
    )


@pytest.mark.xla
def test_collectives_span_the_hosts(suite):
    suite.write(
        """
        @xla_spawn
        def test_it(xla_rank, xla_device):
            assert (xr.global_ordinal(), xr.local_ordinal(), xr.world_size()) == (xla_rank, xla_rank % 4, 8)
            assert xm.all_reduce("sum", torch.tensor([xla_rank], device=xla_device)).item() == 28
        """,
        xla=True,
    )
    for run in start(suite, "", "--xla-isolate=imports", host="v4-8"):
        run.wait().expect(test_it="passed")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_host_lost_in_mid_test_is_named(suite, victim, name):
    suite.write(
        "pytestmark = xla_spawn(timeout=0)\ndef test_it(): note('up'); hang()\ndef test_next(): pass"
    )
    runs = start(suite, *["--xla-pod-timeout=4"] * 3)
    suite.await_note("up", 3)
    listening = [
        c.laddr.ip
        for c in psutil.Process(runs[0].process.pid).net_connections()
        if c.status == "LISTEN"
    ]
    lost = runs.pop(victim).process
    lost.send_signal(getattr(signal, name))
    try:
        for run in runs:
            run.wait().expect(test_it="failed", test_next="failed")
            assert run.text("test_it").startswith(f"host {victim} (127.0.0.1)")
    finally:
        lost.kill()
        lost.wait()
    assert listening == ["127.0.0.1"]


def test_a_host_that_stops_early_leaves_nobody_waiting(suite):
    suite.write(
        "def test_local(): assert os.environ['HOST'] == '0'\n@xla_spawn\ndef test_it(): pass"
    )
    first, second = (run.wait() for run in start(suite, "-x", "-x"))
    second.expect(test_local="failed")
    assert "host 1 (127.0.0.1) has left the run" in first.expect(
        test_local="passed", test_it="failed"
    ).text("test_it")


def test_a_hang_on_one_host_counts_on_all(suite):
    suite.write(
        "pytestmark = xla_spawn(timeout=2)\ndef test_it(xla_rank): xla_rank and hang()\ndef test_next(): pass"
    )
    for run in start(suite, "--xla-max-hangs=1", "--xla-max-hangs=1"):
        assert "rank 1: timed out" in run.wait().expect(test_it="failed").text("test_it")


def test_hosts_that_never_arrive(suite):
    suite.write("@xla_spawn\ndef test_it(): note('ran')")
    [leader] = start(suite, "--xla-pod-timeout=1", size=2)
    follower = suite.start(
        f"--xla-pod={THREE}",
        "--xla-pod-index=2",
        f"--xla-pod-port={free_port()}",
        "--xla-pod-timeout=1",
    )
    assert "host 1 (127.0.0.1) did not arrive within 10 s" in leader.wait().text("test_it")
    assert "host 0 (127.0.0.1) did not arrive within 10 s" in follower.wait().text("test_it")
    assert not suite.notes("ran")


def test_different_selections_are_named(suite):
    suite.write("@xla_spawn\ndef test_it(): pass\ndef test_plain(): pass")
    for run in start(suite, "", "-k plain"):
        assert run.wait().code == 1
        assert "only on host 0 (127.0.0.1): test_it.py::test_it" in run.output


def test_a_port_in_use(suite):
    suite.write("@xla_spawn\ndef test_it(): pass")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = suite.run(
            f"--xla-pod={THREE}", "--xla-pod-index=0", f"--xla-pod-port={taken.getsockname()[1]}"
        )
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "--xla-pod-port" in run.output


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (f"--xla-pod={THREE} --xla-pod-index=3", "--xla-pod-index=3"),
        (f"--xla-pod={THREE}", "--xla-pod-index"),
        (f"--xla-pod={THREE} --xla-pod-index=0 -p xdist -n2", "xdist"),
        ("--xla-pod=127.0.0.1:80,127.0.0.1", "without ports"),
    ],
)
def test_usage_errors(suite, options, says):
    run = suite.run(*options.split())
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert says in run.output


def test_a_pod_from_the_environment_is_not_met_for_isolated_tests(suite):
    suite.write("@xla_isolated\ndef test_it(): assert os.environ['TPU_WORKER_ID'] == '0'")
    run = suite.run("--xla-simulate=v4-8", TPU_WORKER_HOSTNAMES=THREE + ",", TPU_WORKER_ID="2")
    run.expect(test_it="passed")


def test_ranks_count_the_whole_slice():
    v3 = hosts.simulate("v3-8")
    plan = topology.plan_pod(v3, None, 16, 2)
    assert (plan.size, plan.ranks) == (128, ((16, 17), (18, 19), (20, 21), (22, 23)))
    assert topology.plan_pod(v3, 8, 16, 2).hosts == 1
    with pytest.raises(topology.NoTopology):
        topology.plan_pod(v3, 16, 16, 2)


def test_a_different_order_is_named():
    said = [{"slice": "", "version": "", "tests": list(order)} for order in ("ab", "ba")]
    assert "0 has a where 1 has b" in remote.compare_selections(said, str)["broken"]


def test_different_versions_are_named():
    said = [{"version": version, "slice": "", "tests": []} for version in ("1 (a)", "1 (b)")]
    assert "1 has another version of the plugin" in remote.compare_selections(said, str)["broken"]


def test_shared_processes_a_busy_chip_and_leaving_together(suite):
    suite.write("""
        pytestmark = xla_spawn
        def test_leaving(xla_rank):
            atexit.register(note, "log", "exit")
            if xla_rank: time.sleep(1); note("log", "last")
        def test_busy(xla_rank):
            note(f"tries{xla_rank}"); await_note("tries0"); await_note("tries1")
            if Path(f"tries{xla_rank}.txt").read_text().count("\\n") == 1:
                if xla_rank: raise RuntimeError("open(/dev/vfio/0): Device or resource busy")
                hang()
        @xla_spawn(scope="module")
        @pytest.mark.parametrize("n", range(4))
        def test_shared(xla_rank, n):
            note(f"pids{xla_rank}", os.getpid())
            assert "torch" not in sys.modules and (n, xla_rank) != (1, 1)
    """)
    shared = {f"test_shared[{n}]": "failed" if n == 1 else "passed" for n in range(4)}
    for run in start(suite, "", ""):
        run.wait().expect(test_leaving="passed", test_busy="passed", **shared)
    assert suite.notes("log") == ["last", "exit", "exit"]
    for rank in range(2):
        first, second, third, fourth = suite.notes(f"pids{rank}")
        assert first == second != third == fourth


def test_strangers_are_kept_out_and_disturb_nobody(suite):
    suite.write("@xla_spawn\ndef test_it(): pass")
    port = free_port()

    def host(index, key):
        options = f"--xla-simulate=v5e-1 --xla-pod=127.0.0.1,127.0.0.1 --xla-pod-port={port}"
        options += f" --xla-pod-index={index} --xla-lock-dir=locks{index}"
        return suite.start(*options.split(), XLA_ISOLATE_POD_KEY=key)

    leader = host(0, "secret")
    assert "host 0 (127.0.0.1) has another XLA_ISOLATE_POD_KEY" in host(1, None).wait().output
    with socket.create_connection(("127.0.0.1", port)) as noisy:
        noisy.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with socket.create_connection(("127.0.0.1", port)):  # and a silent one
            host(1, "secret").wait().expect(test_it="passed")
    leader.wait().expect(test_it="passed")


def test_a_rank_that_dies_while_its_host_waits_for_the_others(suite):
    suite.write("""
        pytestmark = xla_spawn(timeout=0, scope="module")
        def test_it(xla_rank): threading.Timer(1, os._exit, [7]).start() if xla_rank else hang()
        def test_next(): pass
    """)
    for run in start(suite, "", ""):
        run.wait().expect(test_it="failed", test_next="passed")
        assert run.text("test_it").startswith("host 1 (127.0.0.1): rank 1: exit code 7")


def test_a_host_whose_ranks_all_skip_is_not_waited_for(suite):
    suite.write(
        "from pytest_xla_isolate._controller import group\ngroup.TO_SKIP_ALIKE = 1", name="conftest"
    )
    suite.write(
        "@xla_spawn(timeout=0)\ndef test_it(xla_rank): pytest.skip() if xla_rank else hang()"
    )
    for run in start(suite, "", ""):
        text = run.wait().expect(test_it="failed").text("test_it")
        assert text.startswith("host 1 (127.0.0.1): skipped, while other hosts did not")
