"""What the plugin adds to the log of pytest's --debug."""

import re

from tests.harness import until


def ours(suite):
    text = (suite.path / "debug.log").read_text()
    assert text.startswith("versions pytest-")
    assert "\0" not in text
    return "\n".join(re.findall(r"(?m)^ *[\d.]+ (.*) \[xla-isolate\]$", text))


def test_it_says_how_processes_start_and_why_they_are_signalled(suite):
    suite.write("""
        @xla_isolated(devices=1)
        def test_fork(): subprocess.Popen(["sleep", "999"])
        @xla_isolated(fresh=True, env={"MY_TOKEN": "of-the-test", "MODE": "fast"})
        def test_fresh(): pass
        @xla_isolated(timeout=1)
        def test_hangs(): hang_in_c()
    """)
    run = suite.run("--debug=debug.log", "--xla-simulate=v4-8", XLA_API_KEY="of-the-run")
    run.expect(test_fork="passed", test_fresh="passed", test_hangs="failed")
    log = ours(suite)
    for line in (
        "the host is CPU, simulating a v4-8",
        r"test_fork: leased a share of the host, chips \[0\]",
        "test_fork: process 0 is a fork of PytestProcess",
        r"test_fork: pid \d+ got SIGKILL, since it was left behind",
        "test_fresh: process 0 is a new interpreter.*MODE=fast, MY_TOKEN=<hidden>",
        r"test_fresh: process 0 \(pid \d+\): Exited\(code=0",
        r"test_hangs: process 0 \(pid \d+\) gets SIGTERM, since it is still there",
        "test_hangs: failed",
    ):
        assert re.search(line, log), log
    assert "XLA_API_KEY=<hidden>" in log
    assert "of-the-" not in log


def test_a_killed_run_has_logged_its_last_step(suite):
    suite.write("@xla_isolated\ndef test_it(): note('hanging'); hang()")
    run = suite.start("--debug=debug.log")
    suite.await_note("hanging")
    until(lambda: "Entered" in ours(suite), "the log")
    run.process.kill()
    run.wait()
