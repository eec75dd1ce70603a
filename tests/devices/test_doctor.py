"""--xla-doctor."""

import os
import re

import pytest

from pytest_xla_isolate._devices import discovery
from pytest_xla_isolate._doctor.report import Examination
from pytest_xla_isolate._doctor.variables import conflicts
from pytest_xla_isolate._model import hosts
from pytest_xla_isolate._model.settings import Options
from tests.devices.machines import machine

DOCTOR, V4 = "--xla-doctor", "--xla-simulate=v4-8"


def test_it_loads_no_conftest_and_runs_no_test(suite):
    suite.ini("addopts = --own --xla-isolate=shared")
    suite.write(
        "note('loaded')\ndef pytest_addoption(parser): parser.addoption('--own', action='store_true')",
        name="conftest",
    )
    suite.write("def test_it(): note('loaded')")
    run = suite.run(DOCTOR, V4, XLA_API_KEY="of-the-run", TPU_NUM_DEVICES="1")
    assert (run.code, suite.notes("loaded")) == (0, []), run.output
    for line in (
        "simulating a v4-8",
        "chip 3: free",
        "XLA_API_KEY=<hidden>",
        "read by nothing",
        f"pytest {pytest.__version__}",
        "A run could get the device now.",
    ):
        assert line in run.output
    assert "of-the-run" not in run.output


def test_it_works_where_a_conftest_loads_the_plugin(suite):
    (suite.path / "conftest.py").write_text("pytest_plugins = ['pytest_xla_isolate']")
    run = suite.run(DOCTOR, PYTEST_ADDOPTS=None)
    assert run.code == 0
    assert "A run could get" in run.output


@pytest.mark.parametrize(
    ("host", "keywords", "held", "code"),
    [([V4], "devices=1", "chip 0", 1), ([V4], "", "the whole host", 1), ([], "", "a share", 0)],
)
def test_it_names_who_holds_a_lease_and_leaves_them_alone(suite, host, keywords, held, code):
    suite.write("def pytest_addoption(parser): parser.addoption('--api-key')", name="conftest")
    suite.write(f"""
        @xla_isolated({keywords})
        @pytest.mark.parametrize("n", [os.environ["HF_TOKEN"]])
        def test_holds(n): note("holding"); await_note("go")
    """)
    holder = suite.start(*host, "--api-key", "of-the-command", HF_TOKEN="of-the-holder")
    suite.await_note("holding")
    run = suite.run(DOCTOR, *host)
    suite.note("go")
    assert holder.wait().code == 0
    assert run.code == code
    line = rf"{held}: pid {holder.process.pid} \(.*pytest.*\), since .* ago\), for test_it.py::test_holds\[<hidden>\]"
    assert re.search(line, run.output), run.output
    assert "of-the-" not in run.output
    assert suite.run(DOCTOR, *host).code == 0


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--xla-lock-dir=pytest.ini", "lock directory cannot be used"),
        ("--xla-require=TPU", "but the host is CPU"),
    ],
)
def test_what_would_fail_a_run_fails_it(suite, option, words):
    run = suite.run(DOCTOR, option)
    assert run.code == 1
    assert words in run.output


def test_a_process_without_a_lease_has_a_chip_open(tmp_path):
    root = machine(tmp_path, "v4")
    host = discovery.discover({}, root)
    descriptors = root / f"proc/{os.getpid()}/fd"
    descriptors.mkdir(parents=True)
    (descriptors / "7").symlink_to(host.usable[2].nodes[0])
    (descriptors.parent / "cmdline").touch()
    found = Examination(
        host, Options(lock_dir=str(tmp_path / "locks")), {"TPU_LIBRARY_PATH": "x"}, root
    )
    assert re.search(rf"chip 2 \S+: open in pid {os.getpid()} \(.+\), running since", found.text())
    [obstacle] = found.obstacles
    assert obstacle.endswith(f"kill {os.getpid()}")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "tpu,cpu"}, "choose different devices"),
        ({"TPU_VISIBLE_CHIPS": "0", "TPU_VISIBLE_DEVICES": "1"}, "name different chips"),
        ({"TPU_VISIBLE_CHIPS": "3,4"}, "names chip 4"),
        ({"TPU_PROCESS_ADDRESSES": "local"}, "same TPU_PROCESS_ADDRESSES"),
        (
            {"CPU_NUM_DEVICES": "2", "XLA_FLAGS": "--xla_force_host_platform_device_count=8"},
            "8 in XLA_FLAGS",
        ),
        (
            {
                "PJRT_DEVICE": "TPU",
                "JAX_PLATFORMS": "tpu, cpu",
                "TPU_VISIBLE_CHIPS": "1,0",
                "TPU_VISIBLE_DEVICES": "0,1",
            },
            None,
        ),
    ],
)
def test_variables_that_conflict(variables, words):
    found = [*conflicts(variables, hosts.simulate("v4-8"))]
    assert [words in text for text in found] == [True] * bool(words)


def test_the_visible_devices_of_a_v7_are_halves_of_chips():
    v7 = hosts.simulate("v7x-8")
    assert not [*conflicts({"TPU_VISIBLE_CHIPS": "3", "TPU_VISIBLE_DEVICES": "6,7"}, v7)]
    assert "names chip 4" in next(conflicts({"TPU_VISIBLE_DEVICES": "8"}, v7))
