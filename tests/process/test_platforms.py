"""The decisions made for other systems, with `sys.platform` changed once pytest has started."""

TESTS = """
    import psutil  # for the real system
    sys.platform = os.environ["PLATFORM"]
    IMPORTED_BY = os.getpid()
    @xla_isolated
    def test_one(): assert os.getpid() == IMPORTED_BY
    @xla_spawn(2)
    def test_ranks(): assert os.getpid() == IMPORTED_BY
    def test_plain(): pass
"""


def test_windows_refuses_marked_tests(suite):
    suite.write(TESTS)
    for mode in ("marked", "off"):
        run = suite.run(f"--xla-isolate={mode}", PLATFORM="win32")
        run.expect(test_one="error", test_ranks="error", test_plain="passed")
        assert "tests cannot be isolated on Windows" in run.text("test_one")


def test_macos_starts_afresh_and_finds_leftovers_by_session(suite):
    suite.write(
        TESTS,
        """
        @xla_isolated
        def test_crash():
            subprocess.Popen(["sleep", "1000"])
            segfault()
        """,
    )
    run = suite.run(PLATFORM="darwin")
    run.expect(test_one="passed", test_ranks="passed", test_plain="passed", test_crash="failed")
    assert "SIGSEGV during call" in run.text("test_crash")
    assert "sleep 1000" in run.output
