"""What suites and other versions rely on. Add to these lists; never change or remove an entry."""

import json
import re

import pytest_xla_isolate
from pytest_xla_isolate._devices import lock_files
from pytest_xla_isolate._model import hosts


def test_names():
    assert sorted(pytest_xla_isolate.__all__) == [
        "CollectiveError",
        "ProcessCrashed",
        "ProcessHung",
        "RankLeft",
        "host",
        "xla_budget",
        "xla_isolated",
        "xla_prefork",
        "xla_spawn",
    ]
    assert pytest_xla_isolate.host()._fields[:5] == (
        "kind",
        "name",
        "chips",
        "devices",
        "simulated",
    )
    assert (
        " ".join(hosts.SIMULATED)
        == "v2-8 v3-8 v4-8 v5e-1 v5e-4 v5e-8 v5p-8 v6e-1 v6e-4 v6e-8 v7x-8"
    )


def test_keywords_and_fixtures(suite):
    suite.write("""
        shared = dict(timeout=0, env={}, fresh=False, scope="class", memory_limit="1GB", idle_ok=True)
        @xla_isolated(**shared, devices=1, resets_tpu=True, exitcode=0)
        def test_isolated(): sys.exit(0)
        @xla_spawn(nprocs=1, framework="torch_xla", **shared)
        def test_spawn(): pass
    """)
    suite.run().expect(test_isolated="passed", test_spawn="passed")
    assert sorted(re.findall(r"(?m)^xla_\w+", suite.run("--fixtures").output)) == [
        "xla_device",
        "xla_rank",
        "xla_world_size",
    ]


def test_options(suite):
    text = suite.run("--help").output
    flags = "baseline baseline-update bisect cache cache-size collectives costs doctor isolate jobs lock-dir lock-timeout logs max-hangs min-tests pod pod-index pod-port pod-timeout predict require rules simulate start strict timeout trace"
    assert sorted(set(re.findall(r"(?m)^  --xla-([\w-]+)", text))) == flags.split()
    twins = {flag.replace("-", "_") for flag in flags.split()}
    assert set(re.findall(r"(?m)^  xla_(\w+)", text)) == twins | {
        "allow_skip",
        "allow_unproved",
        "isolate_markers",
        "prefork",
    }


def test_the_lock_format(suite):
    suite.write(
        "@xla_isolated(devices=1)\ndef test_one(): pass\n@xla_isolated\ndef test_all(): pass"
    )
    run = suite.run("--xla-simulate=v4-8").expect(test_one="passed", test_all="passed")
    directory = suite.path / "locks/v1/simulated-v4-8"
    names = ["alone.lock", *(f"chip-{n}.lock" for n in range(4)), "share-0.lock"]
    assert sorted(path.name for path in directory.iterdir()) == names
    record = json.loads((directory / "alone.lock").read_text())
    assert isinstance(record.pop("since"), float)
    assert record == {"pid": run.process.pid, "test": "test_it.py::test_all", "released": True}
    assert lock_files.DEFAULT_DIRECTORY == "/tmp/pytest-xla-isolate"


def test_pytest_does_not_compile_the_package_again(suite):
    suite.write("""
        @xla_isolated
        def test_it():
            loaders = {name: each.__loader__ for name, each in sys.modules.items() if name.startswith("pytest_xla_isolate.")}
            rewritten = [name for name, each in loaders.items() if isinstance(each, type(__loader__))]
            assert len(rewritten) <= 2 < len(loaders), rewritten
    """)
    suite.run().expect(test_it="passed")
