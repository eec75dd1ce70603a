"""A spike between two looks is over ``memory_limit``, and what is not the test's is not."""

import pytest

from tests.harness import slow

SPIKE = """
    def spike(megabytes=40): len(b"x" * megabytes * 1_000_000)
    spike(150)  # a peak that every process starts with
"""
# No sums of pages, no peak in a process's status, and no way to reset that.
BARE_KERNEL = """
    from pytest_xla_isolate._process import memory
    memory.read_table = lambda path: {}
    memory._RESET_THE_PEAK = ""
"""


@pytest.mark.parametrize(
    "mode", ["--xla-start=fork", slow("--xla-start=fresh"), "--xla-isolate=imports"]
)
def test_a_spike_is_seen_in_each_phase(suite, mode):
    suite.write(
        SPIKE,
        """
        pytestmark = xla_isolated(memory_limit="20MB")
        @pytest.fixture
        def early(): spike()
        def test_setup(early): pass
        def test_call(): spike()
        def test_teardown(request): request.addfinalizer(spike)
        def test_small(): spike(5)
        """,
    )
    phases = ("setup", "call", "teardown")
    run = suite.run(mode).expect(test_small="passed", **{f"test_{p}": "failed" for p in phases})
    for phase in phases:
        assert run.text(f"test_{phase}").startswith(f"out of memory during {phase}")


def test_whose_spike_it_is(suite):
    suite.write(
        SPIKE,
        """
        INHERITED = [b"x" * 60_000_000]
        def in_a_child(megabytes):
            if not (pid := os.fork()): spike(megabytes); os._exit(0)
            os.waitpid(pid, 0)
        @xla_isolated(memory_limit="20MB")
        def test_child(): in_a_child(70)
        @xla_isolated(memory_limit="20MB")
        def test_small_children(): in_a_child(1); subprocess.run(["true"])
        @xla_isolated(memory_limit="20MB")
        def test_frees(): INHERITED.clear()
        @xla_spawn(2, memory_limit="30MB")
        def test_rank(xla_rank): spike(50 * xla_rank)
        @xla_spawn(2, memory_limit="90MB")
        def test_ranks_in_turn(xla_rank):
            if xla_rank: await_note("done")
            spike(50); note("done")
        @xla_isolated(memory_limit="60MB", scope="class")
        class TestShared:
            def test_under(self): spike()
            def test_under_again(self): spike()
            def test_over(self): spike(70)
            def test_after(self): pass
        """,
    )
    over = ("test_child", "test_rank", "test_over")
    under = "small_children", "frees", "ranks_in_turn", "under", "under_again", "after"
    run = suite.run().expect(
        **dict.fromkeys(over, "failed"), **{f"test_{name}": "passed" for name in under}
    )
    assert all(run.text(name).startswith("out of memory") for name in over)


def test_a_file_that_was_mapped_is_no_spike(suite):
    suite.write(
        """
        from pytest_xla_isolate._process import memory
        memory._HUGE_PAGE = 0  # those of the machine's other processes would count
        @xla_isolated(memory_limit="40MB")
        def test_it():
            import mmap
            with open("weights", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                assert data.find(b"y") < 0
        """
    )
    (weights := suite.path / "weights").write_bytes(bytes(80_000_000))
    suite.run().expect(test_it="passed")
    weights.unlink()


def test_a_file_that_is_still_mapped_does_not_make_a_small_spike_large(suite):
    suite.write(
        SPIKE,
        """
        from pytest_xla_isolate._process import memory
        memory._HUGE_PAGE, KEPT = 0, []
        @xla_isolated(memory_limit="40MB")
        def test_it():
            import mmap
            KEPT.append(mmap.mmap(os.open("weights", os.O_RDONLY), 0, prot=mmap.PROT_READ))
            assert KEPT[0].find(b"y") < 0
            for _ in range(20000): mmap.mmap(-1, 1).write(b"x")  # many page faults
        """,
    )
    (weights := suite.path / "weights").write_bytes(bytes(80_000_000))
    suite.run().expect(test_it="passed")
    weights.unlink()


def test_a_kernel_that_tells_little(suite):
    suite.write(
        BARE_KERNEL,
        SPIKE,
        """
        INHERITED = b"x" * 60_000_000
        pytestmark = xla_isolated(memory_limit="30MB")
        def test_spike(): spike(50)
        def test_small(): spike(5)
        """,
    )
    run = suite.run().expect(test_spike="failed", test_small="passed")
    assert run.text("test_spike").startswith("out of memory")
