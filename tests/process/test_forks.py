"""What a fork gets of the pytest process's pages and open files."""

import gzip
import lzma
import mmap
import zipfile

import pytest


def kernel_can_populate():
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            page.madvise(23)
        except OSError:
            return False
    return True


@pytest.mark.skipif(not kernel_can_populate(), reason="needs Linux 5.14")
def test_pages_that_tests_write_are_copied_ahead_and_keep_their_contents(suite):
    suite.write("""
        import resource
        PAGE = resource.getpagesize()
        DATA = bytearray(b"a" * 1000 * PAGE)
        @xla_isolated
        @pytest.mark.parametrize("n", range(14))
        def test_it(n):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            assert DATA.count(b"a") == len(DATA)
            DATA[::PAGE] = b"b" * 1000
            note("faults", resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """)
    assert suite.run().code == 0
    faults = [*map(int, suite.notes("faults"))]
    assert faults[0] >= 1000 > 10 * min(faults)


@pytest.mark.parametrize("capture", ["fd", "sys", "no"])
def test_what_a_hook_has_buffered_is_written_once(suite, capture):
    suite.write(
        """
        def pytest_configure(config):
            config.log = open("log.txt", "w")
            config.log.write("configured\\n")
        def pytest_unconfigure(config): config.log.close()
        """,
        name="conftest",
    )
    suite.write("""
        @xla_isolated
        @pytest.mark.parametrize("n", "ab")
        def test_it(n, pytestconfig): pytestconfig.log.write(n + "\\n")
    """)
    assert suite.run(f"--capture={capture}").code == 0
    assert suite.notes("log") == ["configured", "a", "b"]


@pytest.mark.parametrize("mode", ["all", "imports"])
def test_a_suites_own_freeze_hides_no_file(suite, mode):
    suite.write("""
        LOG = open("log.txt", "a", 4096); gc.freeze()
        def test_it():
            global OWN
            OWN = open("own.txt", "w"); gc.freeze()
            LOG.write("written\\n"); OWN.write("written\\n")
    """)
    suite.run(f"--xla-isolate={mode}").expect(test_it="passed")
    assert suite.notes("log") == suite.notes("own") == ["written"]


def test_an_archive_that_a_test_leaves_open_is_completed(suite):
    suite.write("""
        import gzip, io, lzma, zipfile
        KEPT = []
        @xla_isolated
        def test_it():
            KEPT.extend([gzip.open("a.gz", "wt"), lzma.open("a.xz", "wt")])
            for file in KEPT: file.write("written")
            KEPT.append(zipfile.ZipFile("a.zip", "w"))
            KEPT[-1].writestr("member", "written")
            KEPT.append(io.TextIOWrapper(KEPT[-1].open("text", "w")))
            KEPT[-1].write("written")
    """)
    suite.run().expect(test_it="passed")
    assert gzip.decompress((suite.path / "a.gz").read_bytes()) == b"written"
    assert lzma.decompress((suite.path / "a.xz").read_bytes()) == b"written"
    with zipfile.ZipFile(suite.path / "a.zip") as archive:
        assert archive.read("member") == archive.read("text") == b"written"


def test_a_fork_does_not_finalize_what_a_thread_still_holds(suite):
    suite.write("""
        import socket
        class Client:
            def __init__(self, end): self.file = end.makefile("rwb")
            def write(self, data): pass
            def __del__(self): segfault()
        def follow(clients, begun): begun.set(); clients[0].file.readline()
        @xla_isolated
        def test_it():
            global ENDS
            ENDS, begun = socket.socketpair(), threading.Event()
            threading.Thread(target=follow, args=([Client(ENDS[0])], begun), daemon=True).start()
            begun.wait()
    """)
    suite.run().expect(test_it="passed")


def test_a_fork_does_not_wait_for_a_thread_that_is_blocked_in_a_global_file(suite):
    suite.write("""
        import socket
        def send(): FILE.write(bytes(2**24))
        @xla_isolated(timeout=5)
        @pytest.mark.parametrize("mode", ["wb", "rwb"])
        def test_it(mode):
            global ENDS, FILE
            ENDS = socket.socketpair()
            FILE = ENDS[0].makefile(mode)
            threading.Thread(target=send, daemon=True).start()
            ENDS[1].recv(1)
    """)
    run = suite.run()
    assert run.code == 0, run.output


def test_a_fork_exits_though_get_ident_is_replaced_as_gevent_does(suite):
    suite.write("""
        @xla_isolated
        def test_it(): atexit.register(setattr, threading, "get_ident", lambda: 1)
    """)
    suite.run().expect(test_it="passed")


def test_a_temporary_file_that_a_test_leaves_open_is_removed(suite):
    suite.write("""
        import tempfile
        @xla_isolated
        def test_it():
            global KEPT
            KEPT = tempfile.NamedTemporaryFile()
            note("name", KEPT.name)
    """)
    suite.run().expect(test_it="passed")
    [name] = suite.notes("name")
    assert not (suite.tmp / name).exists()


def test_a_fork_does_not_complete_an_archive_of_the_pytest_process(suite):
    suite.write(
        """
        import gzip
        def pytest_configure(config): config.log = gzip.open("a.gz", "wb")
        def pytest_unconfigure(config): config.log.write(b"written"); config.log.close()
        """,
        name="conftest",
    )
    suite.write("def test_it(): pass\ndef test_unfreezes(): gc.unfreeze()")
    suite.run("--xla-isolate=all").expect(test_it="passed", test_unfreezes="passed")
    assert gzip.decompress((suite.path / "a.gz").read_bytes()) == b"written"


def test_a_hook_may_buffer_for_the_file_that_has_pytests_output(suite):
    suite.write(
        """
        def pytest_configure(config):
            config.log = open("log.txt", "a")
        """,
        name="conftest",
    )
    suite.write("""
        @xla_isolated
        def test_it(pytestconfig): pytestconfig.log.write("\\nof the test\\n")
    """)
    with open(suite.path / "log.txt", "a") as output:
        assert suite.run(popen={"stdout": output}).code == 0
    assert suite.notes("log").count("of the test") == 1
