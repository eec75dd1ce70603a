"""The cache's directory and its options. These need no framework."""

import hashlib
import os
import random
import resource
import signal
import stat
import sys
from pathlib import Path

import pytest

from pytest_xla_isolate._cache import processor
from pytest_xla_isolate._cache.store import Store


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def value(number, size=1000):
    return random.Random(number).randbytes(size)


def made(path, limit=10**9):
    store = Store(str(path), limit)
    store.prepare()
    return store


def files(store, suffix):
    return sorted(Path(store.folder).glob(f"*.{suffix}"))


def killed_writer(store, number, calls=None, size=None):
    """A fork that dies after that many calls into C, or that many bytes."""
    if (pid := os.fork()) == 0:
        try:

            def count(frame, event, _):
                nonlocal calls
                calls -= event == "c_return"
                if calls < 0:
                    os.kill(os.getpid(), signal.SIGKILL)

            data = key(number), value(number)
            if size is None:
                sys.setprofile(count)
            else:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
            store.put(*data)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_killed_writers_leave_whole_entries_and_drafts_that_are_swept(tmp_path):
    store, dice, codes = made(tmp_path), random.Random(1), set()
    for number in range(60):
        if was_there := dice.random() < 0.3:
            store.put(key(number), value(number))
        point = {"calls": dice.randrange(16)} if number % 2 else {"size": dice.randrange(1100)}
        codes.add(killed_writer(store, number, **point))
        exists = Path(store.folder, f"{key(number)}.program").exists()
        assert exists or not was_there
        assert store.get(key(number)) == (value(number) if exists else None)
    assert codes == {0, -signal.SIGKILL, -signal.SIGXFSZ}
    entries = files(store, "program")
    assert files(store, "draft")
    store.sweep()
    assert (files(store, "draft"), files(store, "program")) == ([], entries)


def test_any_damage_reads_as_missing_and_is_replaced(tmp_path):
    store, dice = made(tmp_path), random.Random(2)
    store.put(key(1), value(1))
    [path] = files(store, "program")
    whole = path.read_bytes()
    store.put(key(2), value(2))
    [other] = set(files(store, "program")) - {path}
    damaged = [b"", other.read_bytes()]
    for at in dice.sample(range(len(whole)), 100):
        damaged += whole[:at], whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :]
    for data in damaged:
        path.write_bytes(data)
        assert store.get(key(1)) is None
    store.put(key(1), value(1))
    assert store.get(key(1)) == value(1)
    path.chmod(0o666)  # so anyone may have written it
    assert store.get(key(1)) is None


def test_the_entries_used_longest_ago_go_first(tmp_path):
    store = made(tmp_path)
    for number in range(5):
        store.put(key(number), value(number))
        os.utime(f"{store.folder}/{key(number)}.program", (number, number))
    store.get(key(0))
    made(tmp_path, limit=3500).trim()
    assert [number for number in range(5) if store.get(key(number))] == [0, 3, 4]


def test_writers_keep_to_the_limit_as_they_go(tmp_path):
    store = made(tmp_path, limit=50_000)
    for number in range(300):
        store.put(key(number), value(number))
        assert sum(path.stat().st_size for path in files(store, "program")) < 100_000
    with pytest.raises(OSError, match="larger than xla_cache_size"):
        store.put(key(0), value(0, 60_000))


def test_no_file_of_the_users_is_deleted(tmp_path):
    store = made(tmp_path, limit=2000)
    store.put(key(0), value(0))
    folder, [entry] = Path(store.folder), files(store, "program")
    kept = {
        tmp_path / "notes.txt": value(1),
        tmp_path / entry.name: entry.read_bytes(),
        folder / "backup.program": entry.read_bytes(),
        folder / f"{key(1)}.program": value(1, 5000),
        folder / f"{key(2)}.program": entry.read_bytes(),
        folder / f"{key(3)}.{'0' * 16}.draft": value(3),
        folder / f"{key(4)}.program/inside": value(4),
    }
    for path, data in kept.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    (link := folder / f"{key(0)}.{'0' * 16}.draft").symlink_to(tmp_path / entry.name)
    os.mkfifo(pipe := folder / f"{key(5)}.program")
    store.sweep()
    store.trim()
    assert not entry.exists()
    assert {path: path.read_bytes() for path in kept} == kept
    assert link.is_symlink()
    assert pipe.is_fifo()


def test_a_processor_is_known_by_its_model_features_and_cores():
    text = "model name\t: A\ncpu MHz\t: 2000\nflags\t: sse avx\n"
    others = [text.replace("A", "B"), text.replace(" avx", ""), "Features : sve\n", ""]
    known = {processor.describe(cpuinfo, 2) for cpuinfo in [text, *others]}
    assert len(known | {processor.describe(text, 4)}) == 6
    assert processor.describe(text.replace("2000", "3100"), 2) in known


def test_paths_and_sizes_and_a_private_directory(suite):
    suite.write("def test_a(): pass")
    suite.ini("xla_cache = made/here\nxla_cache_size = 1 MiB")
    store = made(suite.path / "made/here")
    for number in range(3):
        store.put(key(number), value(number, 500_000))
    Path(store.folder, f"{key(9)}.{'0' * 16}.draft").touch()
    (suite.path / "below").mkdir()
    run = suite.run("..", popen={"cwd": suite.path / "below", "umask": 0}).expect(test_a="passed")
    assert f"0 hits, 0 misses in {store.directory}" in run.output
    assert (len(files(store, "program")), files(store, "draft")) == (2, [])
    suite.run("--xla-cache=~/a/b", popen={"umask": 0}, HOME=str(suite.path)).expect(test_a="passed")
    assert {stat.S_IMODE((suite.path / name).stat().st_mode) for name in ("a", "a/b")} == {0o700}


@pytest.mark.parametrize(
    ("name", "mode"), [("", 0o770), ("", 0o1777), ("xla-isolate-programs", 0o707)]
)
def test_a_directory_that_others_can_write_is_refused(suite, name, mode):
    suite.write("def test_a(): pass")
    made(suite.path / "cache")
    (suite.path / "cache" / name).chmod(mode)
    run = suite.run("--xla-cache=cache")
    assert (run.code, run.outcomes) == (4, {})
    assert f"other users can write to {suite.path / 'cache' / name}," in run.output


def test_a_file_in_place_of_the_directory_is_kept(suite):
    (suite.path / "cache").write_text("mine")
    assert suite.run("--xla-cache=cache").code == 4
    assert (suite.path / "cache").read_text() == "mine"


def test_a_run_without_the_option_does_not_load_it(suite):
    suite.write(
        "@xla_isolated\ndef test_a(): assert 'pytest_xla_isolate._cache' not in sys.modules"
    )
    assert "cache:" not in suite.run().expect(test_a="passed").output


@pytest.mark.xla
def test_the_summary_says_that_torch_xla_does_not_use_it(suite):
    suite.write(
        "@xla_isolated\ndef test_a(xla_device): torch.ones(2, device=xla_device).cpu()", xla=True
    )
    run = suite.run("--xla-cache=cache").expect(test_a="passed")
    assert "--xla-cache is not used for torch_xla" in run.output
