"""The xla_spawn marker, with tests that do not use torch_xla."""

import re

import pytest

from tests.harness import slow


@pytest.mark.parametrize("options", ["--xla-start=fork", "--xla-start=fresh", "-p xdist -n2"])
def test_each_rank_runs_once_with_its_own_fixtures(suite, options):
    suite.write("""
        import socket
        @pytest.fixture(scope="session")
        def resource(xla_rank):
            yield
            note("torn", xla_rank)
        @xla_spawn(3)
        def test_it(resource, xla_rank, xla_world_size, tmp_path):
            names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
            assert [int(os.environ[name]) for name in names] == [xla_rank, xla_rank, 3, 3]
            if xla_rank == 0:
                socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
            note("pid", os.getpid())
            note("shared", xla_world_size, tmp_path, tmp_path.is_dir(), os.environ["MASTER_PORT"])
        def test_plain(): assert "RANK" not in os.environ
    """)
    suite.run(*options.split()).expect(test_it="passed", test_plain="passed")
    assert sorted(suite.notes("torn")) == ["0", "1", "2"]
    assert (len(set(suite.notes("pid"))), len(set(suite.notes("shared")))) == (3, 1)


@pytest.mark.parametrize("start", ["--xla-start=fork", slow("--xla-start=fresh")])
def test_sizes(suite, start):
    suite.write("""
        def ran(): note(os.environ["PYTEST_CURRENT_TEST"].split("::")[-1].split()[0])
        @xla_spawn
        def test_default(): ran()
        @xla_spawn([1, 2])
        @pytest.mark.parametrize("x", ["a"])
        def test_list(x): ran()
        @xla_spawn(nprocs=(1, 2))
        class Case(unittest.TestCase):
            def test_case(self): ran()
            @xla_isolated
            def test_closest(self): ran()
        @xla_spawn(3)
        @pytest.mark.parametrize("x", [pytest.param(0, marks=xla_spawn(2))])
        def test_param(x): ran()
        def test_hooked(): ran()
    """)
    suite.write(
        "def pytest_collection_modifyitems(items): items[-1].add_marker(xla_spawn([2]))",
        name="conftest",
    )
    sizes = {
        "test_default": 4,
        "test_list[a-nprocs1]": 1,
        "test_list[a-nprocs2]": 2,
        "test_case[nprocs1]": 1,
        "test_case[nprocs2]": 2,
        "test_closest": 1,
        "test_param[0]": 2,
        "test_hooked[nprocs2]": 2,
    }
    suite.run(start).expect(**dict.fromkeys(sizes, "passed"))
    assert {name: len(suite.notes(name)) for name in sizes} == sizes


def test_one_size_can_be_selected_by_its_id(suite):
    suite.write("@xla_spawn([1, 2])\ndef test_it(): pass")
    suite.run("test_it.py::test_it[nprocs2]").expect(**{"test_it[nprocs2]": "passed"})


def test_bad_nprocs(suite):
    bad = ["0", "-1", "'8'", "65", "[]", "[2, 0]", "True", "2, nprocs=2", "2, exitcode=1"]
    suite.write(*(f"@xla_spawn({case})\ndef test_{i}(): note('ran')" for i, case in enumerate(bad)))
    run = suite.run().expect(**{f"test_{i}": "error" for i in range(len(bad))})
    assert all("nprocs" in run.text(name) for name in run.outcomes)
    assert not suite.notes("ran")


def test_one_failed_rank_stops_the_others_which_tear_down(suite):
    suite.write("""
        @pytest.fixture
        def tidy(xla_rank):
            yield
            note("torn", xla_rank)
        @xla_spawn(3, timeout=0)
        def test_it(tidy, xla_rank):
            print("hello from", xla_rank)
            note("up"); await_note("up", 3)
            assert xla_rank != 1
            hang()
    """)
    text = suite.run().expect(test_it="failed").text("test_it")
    assert text.startswith("rank 1: failed during call: assert 1 != 1\n")
    assert "Stopped: rank 0, rank 2." in text
    assert re.findall(r"stdout \(rank (.)\):\n  hello from (.)", text) == [(r, r) for r in "102"]
    assert sorted(suite.notes("torn")) == ["0", "1", "2"]


def test_verdicts_of_a_group(suite):
    suite.write("""
        pytestmark = xla_spawn(2, timeout=0)
        @pytest.fixture
        def broken(): raise OSError("no disk")
        @pytest.fixture
        def alike(xla_rank):
            signal.signal(signal.SIGRTMAX, signal.SIG_IGN)
            note("ready"); await_note("ready", 2)
        def test_alike(alike): assert 1 == 2
        def test_setup(broken): pass
        def test_all_skip(): pytest.skip("no")
        def test_one_skips(xla_rank): xla_rank and pytest.skip("odd")
        def test_one_exits(xla_rank): os._exit(0) if xla_rank else hang_in_c()
        def test_one_dies_at_exit(xla_rank): xla_rank and atexit.register(os.abort)
        @pytest.mark.xfail(strict=True)
        def test_one_xfails(xla_rank): assert xla_rank == 0
        @pytest.mark.xfail
        def test_one_xfails_one_waits(xla_rank): assert xla_rank == 0; wait_for_a_peer()
        @pytest.mark.xfail
        def test_xfail_and_crash(xla_rank):
            if xla_rank: segfault()
        def test_knock_on(xla_rank):
            signal.signal(signal.SIGRTMAX, signal.SIG_IGN)
            if xla_rank == 0: note("lost"); raise RuntimeError("Connection closed by peer")
            await_note("lost"); segfault()
        def test_own_reset(xla_rank):
            if xla_rank: raise RuntimeError("Connection reset by peer")
        @pytest.mark.xfail
        def test_xfail_and_skip(xla_rank):
            if xla_rank: note("skips"); pytest.skip()
            await_note("skips"); assert False
    """)
    run = suite.run()
    assert {name: outcome for name, outcome in run.outcomes.items() if outcome != "failed"} == {
        "test_setup": "error",
        "test_all_skip": "skipped",
        "test_one_xfails": "xfailed",
        "test_one_xfails_one_waits": "xfailed",
    }
    assert run.text("test_alike").count("def test_alike") == 1
    assert re.search(r"rank .: the same", run.text("test_alike"))
    assert run.text("test_one_skips").startswith("rank 1: skipped, while other ranks did not: odd")
    assert run.text("test_one_exits").startswith("rank 1: exit code 0 during call")
    assert run.text("test_one_dies_at_exit").startswith("rank 1: SIGABRT at exit")
    assert run.text("test_knock_on").startswith("rank 1: SIGSEGV")
    assert "def test_own_reset" in run.text("test_own_reset")


def test_a_passing_group_keeps_each_ranks_output_and_properties(suite):
    suite.write("""
        @xla_spawn(2)
        def test_it(xla_rank, record_property):
            print("hello from", xla_rank); record_property(f"loss{xla_rank}", 1); warnings.warn("once")
    """)
    run = suite.run("-rP").expect(test_it="passed")
    assert re.findall(r"call \(rank (.)\) -+\nhello from (.)", run.output) == [
        ("0", "0"),
        ("1", "1"),
    ]
    assert {"loss0", "loss1"} <= run.properties("test_it").keys()
    assert run.output.count("UserWarning: once") == 1
    assert "2 warnings" in run.output  # the other is pytest's, about record_property


def test_a_rank_that_dies_before_the_next_is_forked(suite):
    suite.write("""
        PYTEST = os.getpid()
        def await_the_fork():
            if PYTEST not in (os.getpid(), os.getppid()):  # in the base
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        os.register_at_fork(after_in_parent=await_the_fork)
        @xla_spawn(2)
        def test_it(): os._exit(3)
    """)
    assert "exit code 3 during call" in suite.run().expect(test_it="failed").text("test_it")


def test_a_rank_that_cannot_start(suite):
    suite.write("""
        if os.environ.get("RANK") == "1": raise ImportError("no such" + " library")
        @xla_spawn(2, fresh=True, timeout=0)
        def test_it(): hang()
    """)
    text = suite.run().expect(test_it="failed").text("test_it")
    assert text.startswith("rank 1:")
    assert "no such library" in text


def test_off_skips_more_than_one_rank(suite):
    suite.write("@xla_spawn([1, 2])\ndef test_it(xla_world_size): assert xla_world_size == 1")
    run = suite.run("--xla-isolate=off")
    run.expect(**{"test_it[nprocs1]": "passed", "test_it[nprocs2]": "skipped"})
    assert "--xla-isolate=off" in run.text("test_it[nprocs2]")


def test_an_expected_failure_does_not_excuse_the_exit(suite):
    suite.write("""
        pytestmark = [xla_spawn(2, timeout=8), pytest.mark.xfail]
        def test_clean(xla_rank): assert xla_rank; wait_for_a_peer()
        def test_hang(xla_rank): xla_rank or atexit.register(hang); assert xla_rank; wait_for_a_peer()
    """)
    run = suite.run().expect(test_clean="xfailed", test_hang="failed")
    assert run.text("test_hang").startswith("rank 0: timed out after 8 s at exit")


def test_a_memory_limit_holds_for_ranks_that_are_quick(suite):
    suite.write("""
        KEPT = []
        @xla_isolated(memory_limit="30MB")
        def test_one(): KEPT.append(b"x" * 40_000_000)
        @xla_spawn(2, memory_limit="60MB")
        def test_together(): KEPT.append(b"x" * 35_000_000)
        @xla_isolated(memory_limit="30MB")
        def test_patches_open(monkeypatch): monkeypatch.setattr("builtins.open", None)
    """)
    run = suite.run().expect(test_one="failed", test_together="failed", test_patches_open="passed")
    assert run.text("test_one").startswith("out of memory")
    assert run.text("test_together").startswith("out of memory")


def test_no_rank_leaves_before_all_are_done(suite):
    suite.write("""
        @xla_spawn(2)
        def test_it(xla_rank, request):
            atexit.register(note, "log", "exit")
            if xla_rank: await_note("done"); time.sleep(1); note("log", "last")
            else: request.addfinalizer(lambda: note("done"))
        @xla_spawn(2, timeout=2)
        def test_hang(xla_rank): xla_rank and hang()
    """)
    run = suite.run().expect(test_it="passed", test_hang="failed")
    assert suite.notes("log") == ["last", "exit", "exit"]
    assert run.text("test_hang").startswith("rank 1: timed out")
    assert "Passed: rank 0." in run.text("test_hang")


def test_a_rank_that_its_runtime_aborts_is_never_the_first_cause(suite):
    suite.write("""
        def abort(): print("Lost connection to the SliceBuilder", file=sys.stderr, flush=True); os.abort()
        def fail_after_it(rank):
            if rank == 0: note(os.environ["MASTER_PORT"]); abort()
            await_note(os.environ["MASTER_PORT"]); raise KeyError
        pytestmark = xla_spawn(2)
        def test_fails(xla_rank): fail_after_it(xla_rank)
        @pytest.mark.xfail(raises=KeyError)
        def test_expected(xla_rank): fail_after_it(xla_rank)
        def test_alone(xla_rank): xla_rank or abort()
    """)
    run = suite.run().expect(test_fails="failed", test_expected="xfailed", test_alone="failed")
    assert run.text("test_fails").startswith("rank 1: failed during call: KeyError")
    assert "rank 0: lost another rank during call: its runtime" in run.text("test_fails")
    assert run.text("test_alone").startswith("rank 0: SIGABRT")


@pytest.mark.xla
def test_a_world_of_the_wrong_size_does_not_pass(suite):
    suite.write(
        """
        @xla_spawn(2)
        @pytest.mark.parametrize("name, value", [("XLA_USE_SPMD", "1"), ("CPU_NUM_DEVICES", "3")])
        def test_it(name, value):
            os.environ[name] = value
            assert torch.ones(1).to("xla").item() == 1
        """,
        xla=True,
    )
    run = suite.run()
    assert "is 1 on CPU, but 2 on CPU was planned: SPMD" in run.text("test_it[XLA_USE_SPMD-1]")
    assert "is 6 on CPU, but 2 on CPU" in run.text("test_it[CPU_NUM_DEVICES-3]")
