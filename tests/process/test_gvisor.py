"""Verdicts are right under gVisor, the kernel of GKE Sandbox, whose /proc tells less."""

import pytest

# Has our own code read what gVisor would give it.
IMITATION = r"""
    import re, resource
    from pytest_xla_isolate._process import kernel, memory

    def as_gvisor(path, *args, real=Path.read_text, **kwargs):
        if not path.is_relative_to("/proc"):
            return real(path, *args, **kwargs)
        if path.name in ("smaps_rollup", "syscall", "vmstat"):
            raise FileNotFoundError(path)
        text = real(path, *args, **kwargs)
        if path.name == "statm":
            return " ".join(text.split()[:2]) + " 0 0 0 0 0\n"
        return re.sub(r"(?m)^(lock|VmHWM|RssFile):.*\n", "", text)

    def without_faults(who, real=resource.getrusage):
        return resource.struct_rusage((*real(who)[:6], 0, *real(who)[7:]))

    Path.read_text, resource.getrusage = as_gvisor, without_faults
    memory._RESET_THE_PEAK = ""
"""


@pytest.fixture(autouse=True)
def gvisor(suite):
    suite.write(IMITATION, name="imitation")
    suite.env["PYTEST_ADDOPTS"] += " -p imitation"


def test_what_counts_towards_the_memory_limit(suite):
    suite.write("""
        import mmap
        from pytest_xla_isolate._process import memory
        memory._SCAN = 0
        INHERITED, KEPT = b"x" * 60_000_000, []
        pytestmark = xla_isolated(memory_limit="40MB", timeout=60)
        def keep(megabytes): KEPT.append(b"x" * megabytes * 1_000_000)
        def in_forks(count, work):
            for _ in range(count):
                if not os.fork(): work(); os._exit(0)
        def linger(): time.sleep(0.5)
        def test_empty(): pass
        def test_idle_forks(): in_forks(2, linger); os.wait(); os.wait()
        def test_mapped_file():
            KEPT.append(mmap.mmap(os.open("weights", os.O_RDONLY), 0, prot=mmap.PROT_READ))
            assert KEPT[0].find(b"y") < 0; linger()
        def test_one_block_for_all():
            block = mmap.mmap(-1, 20_000_000)
            def read(): block.find(b"y"); linger()
            in_forks(2, read); read(); os.wait(); os.wait()
        def test_kept(): keep(50)
        def test_shared_memory(): KEPT.append(mmap.mmap(-1, 60_000_000)); KEPT[0].find(b"y")
        def test_together(): in_forks(1, lambda: (keep(25), hang())); keep(25); hang()
    """)
    (weights := suite.path / "weights").write_bytes(bytes(60_000_000))
    under = "test_empty", "test_idle_forks", "test_mapped_file", "test_one_block_for_all"
    over = "test_kept", "test_shared_memory", "test_together"
    run = suite.run().expect(**dict.fromkeys(under, "passed"), **dict.fromkeys(over, "failed"))
    assert all(run.text(name).startswith("out of memory") for name in over)
    weights.unlink()


def test_what_forks_would_share_is_not_forked(suite):
    tops = {
        "lock": "FILE = open('lock', 'w'); fcntl.flock(FILE, fcntl.LOCK_SH)",
        "memory": "BLOCK = mmap.mmap(-1, 1)",
        "log": "HANDLER = logging.FileHandler('log')",
    }
    for name, top in tops.items():
        suite.write(
            f"""
            import fcntl, logging, mmap
            {top}
            PID = os.getpid()
            @pytest.mark.parametrize("n", "ab")
            @xla_isolated
            def test_{name}(n): assert (os.getpid() == PID) is {name != "log"}
            """,
            name=f"test_{name}",
        )
    run = suite.run()
    assert run.code == 0, run.output
    assert "may have locked it" in run.output
