"""The temporary directory is the tests', and the run keeps its own files elsewhere."""

from pathlib import Path

import pytest

EMPTY = """
    import shutil, tempfile
    def empty():
        for path in Path(tempfile.gettempdir()).iterdir():
            assert path.parent == Path(os.environ["TMPDIR"])
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
"""


@pytest.mark.parametrize("mode", ["--xla-start=fork", "--xla-start=fresh", "--xla-isolate=imports"])
def test_a_test_may_empty_its_temporary_directory(suite, mode):
    suite.write(
        EMPTY,
        """
        @xla_isolated
        def test_empties(): note("scratch", os.environ["XLA_ISOLATE_LOCK_DIR"]); empty()
        @xla_isolated
        def test_next(request): empty(); (request.getfixturevalue("tmp_path") / "file").touch()
        @xla_isolated
        def test_crash(): print("last", "words"); empty(); segfault()
        def test_plain(tmp_path): (tmp_path / "file").touch()
        """,
    )
    run = suite.run(mode, XLA_ISOLATE_SCRATCH_DIR=None)
    run.expect(test_empties="passed", test_next="passed", test_crash="failed", test_plain="passed")
    assert "in segfault" in run.text("test_crash")
    assert "last words" in run.output
    assert not Path(suite.notes("scratch")[0]).parent.exists()


def test_the_loss_of_the_runs_files_is_named_and_costs_one_test(suite):
    suite.write(
        EMPTY,
        """
        pytestmark = xla_isolated
        @pytest.mark.parametrize("n", range(4))
        def test_before(n): pass
        def test_empties():
            scratch = Path(os.environ["XLA_ISOLATE_LOCK_DIR"]).parent
            while os.cpu_count() > 1 and len(list(scratch.glob("*/*/*.stacks"))) < 2:
                time.sleep(0.01)  # for the next test's process, which is forked ahead
            empty()
            os._exit(1)
        def test_next(): pass
        """,
    )
    before = {f"test_before[{n}]": "passed" for n in range(4)}
    run = suite.run().expect(**before, test_empties="failed", test_next="passed")
    assert "Set XLA_ISOLATE_SCRATCH_DIR" in run.text("test_empties")
