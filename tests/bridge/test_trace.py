"""--xla-trace."""

import collections
import json
import signal

import pytest

TRACE = "--xla-trace=out/run.json"


def tracks(suite, closing=""):
    """By name: the spans of each track, every one with the names of those inside it."""
    entries = json.loads((suite.path / "out/run.json").read_text() + closing)
    processes = {e["pid"]: e["args"]["name"] for e in entries if e["name"] == "process_name"}
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in entries if e["name"] == "thread_name"}
    found = collections.defaultdict(list)
    for span in sorted((e for e in entries if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        track = found[f"{processes[span['pid']]}: {names[span['pid'], span['tid']]}"]
        span["end"], span["inside"] = span["ts"] + span["dur"], {}
        if track and span["ts"] < track[-1]["end"]:
            assert span["end"] <= track[-1]["end"], "spans must nest"
            track[-1]["inside"][span["name"]] = span
        else:
            track.append(span)
    return {name: {span["name"]: span for span in spans} for name, spans in found.items()}


def test_each_rank_has_a_track_with_its_stages(suite):
    suite.write("""
        @xla_spawn(2)
        def test_ranks(xla_rank): time.sleep(0.3 * xla_rank)
        @xla_isolated
        def test_crash(): segfault()
        def test_plain(): pass
    """)
    run = suite.run(TRACE).expect(test_ranks="passed", test_crash="failed", test_plain="passed")
    assert "the trace is in" in run.output
    found = tracks(suite)
    assert [*found["pytest: pytest"]] == ["collection", "test_it.py::test_plain"]
    first, second = (
        found[f"pytest: job 1{rank}"]["test_it.py::test_ranks"] for rank in ("", ", rank 1")
    )
    stages = [
        "waiting for a layer",
        "waiting for the lease",
        "start",
        "import",
        "setup",
        "call",
        "teardown",
        "exit",
    ]
    assert [*first["inside"]] == [*second["inside"]] == stages
    assert second["inside"]["call"]["dur"] >= 300_000
    assert second["args"] == {"outcome": "passed", "ranks": "1"}
    crash = found["pytest: job 1"]["test_it.py::test_crash"]
    assert [*crash["inside"]][-1] == "call"
    assert crash["args"] == {"outcome": "failed"}
    assert "layer for test_it.py" in found["pytest: other process 1"]


@pytest.mark.parametrize("options", [["--xla-jobs=2"], ["-p", "xdist", "-n2"]])
def test_tests_side_by_side_are_on_two_tracks(suite, options):
    suite.write("""
        @xla_isolated(devices=1)
        @pytest.mark.parametrize("n", "ab")
        def test_it(n): note("here"); await_note("here", 2)
    """)
    assert suite.run(TRACE, "--xla-simulate=v4-8", *options).code == 0
    a, b = (next(iter(track.values())) for name, track in tracks(suite).items() if "job" in name)
    assert {a["name"], b["name"]} == {"test_it.py::test_it[a]", "test_it.py::test_it[b]"}
    assert max(a["ts"], b["ts"]) < min(a["end"], b["end"])


def test_a_lasting_process_has_one_start(suite):
    suite.write("def test_a(): pass\ndef test_b(): pass")
    suite.run(TRACE, "--xla-isolate=shared").expect(test_a="passed", test_b="passed")
    found = tracks(suite)
    assert "import" in found["pytest: other process 1"]["the collection"]["inside"]
    for name in "ab":
        assert [*found["pytest: job 1"][f"test_it.py::test_{name}"]["inside"]] == [
            "setup",
            "call",
            "teardown",
        ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_cut_short(suite, number):
    suite.write("""
        pytestmark = xla_isolated
        def test_done(): pass
        def test_hangs(): note("hanging"); hang()
    """)
    run = suite.start(TRACE)
    suite.await_note("hanging")
    run.process.send_signal(number)
    run.wait()
    spans = tracks(suite, "]" * (number == signal.SIGKILL))["pytest: job 1"]
    outcomes = [span["args"]["outcome"] for span in spans.values()]
    assert outcomes == ["passed", "interrupted"][: 1 + (number == signal.SIGINT)]


def test_ids_stay_text_and_show_no_secret(suite):
    suite.ini("disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true")
    suite.write(r"""
        @xla_isolated(env={"MY_PASSWORD": "of-the-test"})
        @pytest.mark.parametrize("n", ['"},\\\n é', os.environ["HF_TOKEN"], "of-the-test"])
        def test_it(n): pass
    """)
    assert suite.run(TRACE, HF_TOKEN="hf_abcdefgh").code == 0
    assert [*tracks(suite)["pytest: job 1"]] == [
        'test_it.py::test_it["},\\\n é]',
        "test_it.py::test_it[<hidden>]",
    ]


def test_only_an_earlier_trace_is_overwritten(suite):
    suite.write("""
        @xla_isolated
        def test_it():
            Path("inner.py").write_text("def test_inner(): pass")
            inner = subprocess.run([sys.executable, "-m", "pytest", "inner.py", "-p", "xdist", "-n1", "--xla-trace=out/run.json"], capture_output=True)
            assert inner.returncode == 0 and b"another run is writing that file" in inner.stdout
    """)
    for _ in range(2):
        suite.run(TRACE).expect(test_it="passed")
        assert [*tracks(suite)["pytest: job 1"]] == ["test_it.py::test_it"]
        assert "gw0" not in (suite.path / "out/run.json").read_text()
    source = (suite.path / "test_it.py").read_text()
    run = suite.run("--xla-trace", "test_it.py")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "not an earlier trace" in run.output
    assert (suite.path / "test_it.py").read_text() == source


def test_a_lost_file_changes_no_verdict(suite):
    suite.write("@xla_isolated\ndef test_it(): os.remove('out/run.json')")
    assert "could not be written" in suite.run(TRACE).expect(test_it="passed").output


def test_a_tests_patches_neither_fail_it_nor_lose_its_span(suite):
    suite.write("""
        @pytest.mark.parametrize("name", ["builtins.open", "os.open", "os.getpid", "json.dumps"])
        def test_it(name, monkeypatch): monkeypatch.setattr(name, lambda *_, **__: 1 / 0)
    """)
    plain, traced = suite.run(), suite.run(TRACE)
    assert (plain.code, traced.code) == (0, 0), plain.output + traced.output
    assert len(tracks(suite)["pytest: pytest"]) == 1 + 4


def test_a_secret_that_pytest_escapes_in_an_id_is_hidden(suite):
    suite.write("""
        @xla_isolated
        @pytest.mark.parametrize("key", [os.environ["MY_KEY"]])
        def test_it(key): pass
    """)
    assert suite.run(TRACE, MY_KEY="line one\nline twö\\").code == 0
    assert [*tracks(suite)["pytest: job 1"]] == ["test_it.py::test_it[<hidden>]"]
