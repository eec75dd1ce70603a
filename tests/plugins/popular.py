"""The most used pytest plugins, each with a small suite that uses its main feature."""

import html
import json
import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

PAIR = """
def test_pass(): pass
def test_fail(): assert 1 == 2
"""
USUAL = {"test_pass": "passed", "test_fail": "failed"}


class Refusal(NamedTuple):
    args: str
    way_out: str  # an option, which the error names and which is then added


class Case(NamedTuple):
    name: str  # on PyPI
    load: str  # for -p
    source: str = PAIR
    args: str = ""
    # What the plugin wrote or printed, from the run's directory and output.
    result: Callable | None = None
    outcomes: dict = USUAL
    code: int = 1
    ini: str = ""
    files: dict | None = None  # other modules, by name
    refusal: Refusal | None = None
    isolated_args: str = ""  # that would break the plain run


def printed(pattern):
    return lambda path, output: re.findall(pattern, output)


def written(name, read=str):
    return lambda path, output: read((path / name).read_text())


def in_json(name, read):
    return written(name, lambda text: read(json.loads(text)))


def picked(rows, *keys):
    return [[row.get(key) for key in keys] for row in rows]


def html_rows(text):
    data = json.loads(html.unescape(re.search(r'data-jsonblob="(.*?)"', text)[1]))
    return [picked(rows, "testId", "result", "extras") for rows in data["tests"].values()]


def allure_results(path, output=None):
    results = [json.loads(file.read_text()) for file in path.glob("allure/*-result.json")]
    return sorted(
        (result["name"], result["status"], picked(result.get("steps", ()), "name", "status"))
        for result in results
    )


def pair(body, arguments="", above="", head="", define="def"):
    """Two tests with one body, in which OK is true for the first and false for the second."""
    tests = (
        f"{above}\n{define} {name}({arguments}):\n{textwrap.indent(body, '    ')}".replace(
            "OK", str(outcome == "passed")
        )
        for name, outcome in USUAL.items()
    )
    return "\n".join([head, *tests])


DJANGO = """
import django.conf
django.conf.settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=["django.contrib.contenttypes"],
)
"""
# It fails on its first try, whichever process the second is in.
SECOND_TRY = """
note("tries-OK")
assert OK and Path("tries-OK.txt").read_text().count("\\n") > 1"""


def tries(path, output):
    return [(path / f"tries-{ok}.txt").read_text().count("\n") for ok in (True, False)]


CASES = [
    Case(
        "anyio",
        "anyio",
        pair(
            "await anyio.sleep(0)\nassert OK",
            above="@pytest.mark.anyio",
            head="import anyio\n@pytest.fixture\ndef anyio_backend(): return 'asyncio'",
            define="async def",
        ),
    ),
    Case(
        "pytest-cov",
        "pytest_cov",
        PAIR + "def unused():\n    pass",
        "--cov=. --cov-report=json",
        in_json("coverage.json", lambda data: data["files"]["test_it.py"]["missing_lines"]),
    ),
    Case(
        "pytest-asyncio",
        "asyncio",
        pair(
            "await asyncio.sleep(0)\nassert OK",
            above="@pytest.mark.asyncio",
            head="import asyncio",
            define="async def",
        ),
    ),
    Case(
        "pytest-json-ctrf",
        "ctrf",
        pair("assert OK", above="@pytest.mark.filterwarnings('error')"),
        "--ctrf=ctrf.json",
        in_json("ctrf.json", lambda d: picked(d["results"]["tests"], "name", "status", "tags")),
    ),
    Case("pytest-xdist", "xdist", pair("assert (worker_id == 'gw0') == OK", "worker_id"), "-n1"),
    Case(
        "pytest-mock",
        "pytest_mock",
        pair("nice = mocker.patch('os.nice')\nos.nice(OK)\nnice.assert_called_with(1)", "mocker"),
        result=printed("pytest introspection follows"),
    ),
    Case(
        "typeguard",
        "typeguard",
        pair("double(1 if OK else 'a')", head="from typed import double"),
        "--typeguard-packages=typed",
        printed(r"E +typeguard.TypeCheckError.*"),
        files={"typed": "def double(n: int): return 2 * n"},
    ),
    Case(
        "Faker",
        "faker",
        pair("note('names', faker.name())\nassert OK", "faker"),
        result=written("names.txt"),
    ),
    Case(
        "pytest-timeout",
        "timeout",
        pair("OK or hang()", above="@pytest.mark.timeout(60 if OK else 1)"),
    ),
    Case("pytest-rerunfailures", "rerunfailures", pair(SECOND_TRY), "--reruns=2", tries),
    Case(
        "hypothesis",
        "hypothesispytest",
        pair(
            "assert OK or n < 5",
            "n",
            "@settings(database=None, deadline=None, phases=['generate', 'shrink'])\n@given(st.integers(0, 9))",
            "from hypothesis import given, settings, strategies as st",
        ),
        "--hypothesis-seed=1 --hypothesis-show-statistics",
        printed(r"n=\d,|Stopped because.*"),
    ),
    Case(
        "pytest-metadata",
        "metadata",
        pair("assert (metadata['chip'] == 'v4') == OK", "metadata"),
        "-v --metadata chip v4",
        printed("'chip': 'v4'"),
    ),
    Case(
        "time-machine",
        "time_machine",
        pair("time_machine.move_to(0)\nassert (time.time() < 999) == OK", "time_machine"),
    ),
    Case(
        "requests-mock",
        "requests_mock",
        pair(
            "requests_mock.get('http://127.0.0.1/', json=OK)\nassert requests.get('http://127.0.0.1/').json()",
            "requests_mock",
            head="import requests",
        ),
    ),
    Case(
        "pytest-html",
        "metadata html html_fixtures",
        pair(
            "extras.append(pytest_html.extras.text('loss'))\nassert OK",
            "extras",
            head="import pytest_html",
        ),
        "--html=report.html --self-contained-html",
        written("report.html", html_rows),
    ),
    Case(
        "pytest-env", "env", pair("assert (os.environ['CHIP'] == 'v4') == OK"), ini="env = CHIP=v4"
    ),
    Case(
        "pytest-django",
        "django",
        pair(
            "assert ContentType.objects.exists() == OK",
            "db",
            head="from django.contrib.contenttypes.models import ContentType",
        ),
        files={"conftest": DJANGO},
    ),
    Case(
        "respx",
        "respx",
        pair(
            "respx_mock.get('http://127.0.0.1/').respond(json=OK)\nassert httpx.get('http://127.0.0.1/', trust_env=False).json()",
            "respx_mock",
            head="import httpx",
        ),
    ),
    Case(
        "pytest-split",
        "pytest-split",
        PAIR + "def test_c(): pass\ndef test_d(): pass",
        "--splits=2 --group=1 --store-durations",
        in_json(".test_durations", sorted),
    ),
    Case(
        "pytest-benchmark",
        "benchmark",
        pair("benchmark.pedantic(int, rounds=3)\nassert OK", "benchmark"),
        "--benchmark-json=times.json",
        in_json(
            "times.json", lambda d: [(b["name"], b["stats"]["rounds"]) for b in d["benchmarks"]]
        ),
        # Asking for the processor's name takes a second.
        files={"conftest": "def pytest_benchmark_generate_machine_info(): return {}"},
    ),
    Case(
        "pytest-json-report",
        "pytest_jsonreport",
        pair("json_metadata['loss'] = 1\nprint('said')\nassert OK", "json_metadata"),
        "--json-report",
        in_json(
            ".report.json",
            lambda d: [
                (t["outcome"], t.get("metadata"), t["call"].get("stdout")) for t in d["tests"]
            ],
        ),
    ),
    Case(
        "pytest-repeat",
        "repeat",
        args="--count=2",
        outcomes={f"{name}[{n}-2]": outcome for name, outcome in USUAL.items() for n in (1, 2)},
    ),
    Case(
        "pytest-socket",
        "socket",
        pair("OK or socket.socket().close()", head="import socket"),
        "--disable-socket",
        printed(r"E +pytest_socket.SocketBlockedError"),
    ),
    Case(
        "pytest-unordered",
        "unordered",
        pair("assert [1, 2] == unordered([2, OK])", head="from pytest_unordered import unordered"),
        result=printed(r"E  .*"),
    ),
    Case(
        "syrupy",
        "syrupy",
        pair("assert snapshot == [1, 2]\nassert OK", "snapshot"),
        "--snapshot-update",
        written("__snapshots__/test_it.ambr"),
    ),
    Case(
        "pytest-base-url",
        "base_url",
        pair("assert (base_url == 'http://127.0.0.1') == OK", "base_url"),
        "--base-url=http://127.0.0.1",
    ),
    Case(
        "pytest-custom-exit-code",
        "custom_exit_code",
        args="--suppress-tests-failed-exit-code",
        code=0,
    ),
    Case(
        "pytest-icdiff", "icdiff", pair("assert {'a': True} == {'a': OK}"), result=printed("E  .*")
    ),
    Case(
        "pytest-order",
        "pytest_order",
        "def test_pass(): note('order', 1)\n@pytest.mark.order(before='test_pass')\ndef test_fail(): assert note('order', 2)",
        result=written("order.txt"),
    ),
    Case(
        "pytest-httpx",
        "pytest_httpx",
        pair(
            "httpx_mock.add_response(json=OK)\nassert httpx.get('http://127.0.0.1/', trust_env=False).json()",
            "httpx_mock",
            head="import httpx",
        ),
    ),
    Case(
        "pytest-instafail",
        "instafail",
        args="--instafail",
        result=printed("_ test_fail _|= FAILURES ="),
    ),
    Case(
        "allure-pytest",
        "allure_pytest",
        pair("with allure.step('compile'):\n    assert OK", head="import allure"),
        "--alluredir=allure --clean-alluredir",
        allure_results,
    ),
    Case("pytest-forked", "pytest_forked", isolated_args="--forked"),
    Case(
        "pytest-randomly",
        "randomly",
        pair("note('drawn', OK, random.random())\nassert OK", head="import random"),
        "--randomly-seed=3",
        written("drawn.txt"),
    ),
    Case(
        "pytest-sugar",
        "sugar",
        args="--force-sugar",
        result=printed(r"[\u2713\u2a2f]+|\d (?:passed|failed)"),
    ),
    Case(
        "inline-snapshot",
        "inline_snapshot",
        pair("assert OK == snapshot(True)", head="from inline_snapshot import snapshot"),
        refusal=Refusal("--inline-snapshot=fix", "--xla-isolate=off"),
    ),
    Case(
        "pytest-dependency",
        "dependency",
        pair("assert OK", above="@pytest.mark.dependency")
        + "\n@pytest.mark.dependency(depends=['test_pass'])\ndef test_runs(): assert 0"
        + "\n@pytest.mark.dependency(depends=['test_fail'])\ndef test_waits(): pass",
        outcomes=USUAL | {"test_runs": "failed", "test_waits": "skipped"},
        refusal=Refusal("--xla-jobs=2", "--xla-jobs=1"),
    ),
    Case(
        "pytest-check",
        "check",
        pair("check.is_true(OK)\ncheck.equal(OK, True)", "check"),
        result=printed(r"Failed Checks: \d"),
    ),
    Case(
        "flaky",
        "flaky",
        pair(SECOND_TRY, above="@flaky(max_runs=3)", head="from flaky import flaky"),
        result=lambda path, output: (
            tries(path, output),
            re.findall(r"test_\w+ (?:passed|failed).*", output),
        ),
    ),
    Case(
        "pyfakefs",
        "fakefs",
        pair("fs.create_file('/made/up')\nassert os.path.exists('/made/up') == OK", "fs"),
    ),
    Case("pytest-testmon", "pytest-testmon", refusal=Refusal("--testmon", "--no-testmon")),
    Case(
        "pytest-retry",
        "pytest-retry",
        pair(SECOND_TRY),
        "--retries=2",
        lambda path, output: (
            tries(path, output),
            re.findall(r"\d retried|test_\w+ (?:passed|failed) .*", output),
        ),
    ),
]
