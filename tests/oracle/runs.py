"""Runs pytest on some files, and reads all that the run showed and left behind."""

import contextlib
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

PLUGIN = "pytest_xla_isolate"
WARM_UP = {
    "test_it.py": "def test_it(): assert 0",
    "conftest.py": """
import sys

def pytest_terminal_summary():
    specs = [vars(module).get("__spec__") for module in list(sys.modules.values())]
    names = [spec.name for spec in specs if spec and spec.name not in ("conftest", "test_it")]
    with open("modules", "w") as file:
        print(*(name for name in names if "__main__" not in name), sep="\\n", file=file)
""",
}
LAST_FAILED = ".pytest_cache/v/cache/lastfailed"
DRAWN = re.compile(r"drawn_[a-z]+")  # an id that differs in every run
COUNT = re.compile(r"(\d+) (passed|failed|skipped|deselected|xfailed|xpassed|error)")


@dataclass
class Result:
    code: int | None  # None if the run had to be killed
    output: str = ""
    tests: list = field(default_factory=list)  # (id, outcome), in the order of the reports
    counts: Counter = field(default_factory=Counter)  # those of the terminal's last line
    files: dict = field(default_factory=dict)  # the lines of each file that it wrote


class Runner(contextlib.ExitStack):
    """Two servers: `isolating` has imported the plugin, and `plain` has never seen it."""

    def __init__(self):
        super().__init__()
        modules = _modules_of_a_run()
        self.plain = self.enter_context(Server([name for name in modules if PLUGIN not in name]))
        self.isolating = self.enter_context(Server(modules))


@functools.cache
def _modules_of_a_run():
    """Importing these is most of what a small run costs, so the servers do it once."""
    with Server([]) as server:
        result = server.run(WARM_UP, ["-p", PLUGIN, "--xla-isolate=all"], {})
    assert result.code == 1, result.output
    return result.files["modules"]


class Server(contextlib.AbstractContextManager):
    """A process that forks pytest runs, one at a time."""

    def __init__(self, modules):
        unwanted = ("TOX_", "PYTEST_", "COV_", "TPU_", "XLA_", "FLAVOUR", "RANK", "WORLD_SIZE")
        unwanted += ("PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONUNBUFFERED")
        env = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PJRT_DEVICE": "CPU", "COLUMNS": "160"}
        self._server = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("server.py"), *modules],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def __exit__(self, *error):
        self._server.__exit__(*error)

    def run(self, files, args, env, patience=120):
        with tempfile.TemporaryDirectory(prefix="oracle") as name:
            root = Path(name)
            directory, log, xml = root / "suite", root / "output", root / "junit.xml"
            for path, text in files.items():
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).write_text(text)
            request = {
                "directory": str(directory),
                "args": [f"--junitxml={xml}", "--tb=short", "--color=no", *args],
                "env": env | {"TMPDIR": name, "XLA_ISOLATE_LOCK_DIR": str(root / "locks")},
                "log": str(log),
            }
            code = self._exit_code(request, patience)
            output = log.read_text(errors="replace")
            tests = _tests(xml) if xml.exists() else []
            return Result(code, output, tests, _counts(output), _written(directory, files))

    def _exit_code(self, request, patience):
        answers = self._server.stdout
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        pid = int(answers.readline())
        ended = False
        try:
            ended = bool(select.select([answers], [], [], patience)[0])
        finally:
            if not ended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        code = int(answers.readline())
        return code if ended else None


def _read(path):
    return DRAWN.sub("drawn", path.read_text(errors="replace"))


def _tests(xml):
    """Each outcome has the test's own properties, and the `because_...` words of its report."""
    tests = []
    for case in ElementTree.fromstring(_read(xml)).iter("testcase"):
        words = []
        for part in case:
            if part.tag in ("failure", "error", "skipped"):
                words.append("xfailed" if part.get("type") == "pytest.xfail" else part.tag)
                words += sorted(set(re.findall(r"because_\w+", f"{part.attrib} {part.text}")))
        properties = {(part.get("name"), part.get("value")) for part in case.iter("property")}
        own = [f"{name}={value}" for name, value in sorted(properties) if "xla" not in name]
        outcome = " ".join((words or ["passed"]) + own)
        tests.append((f"{case.get('classname')}::{case.get('name')}", outcome))
    return tests


def _counts(output):
    last = "".join(re.findall(r"^=+ (.*) in [\d.]+s.* =+$", output, re.MULTILINE)[-1:])
    return Counter({word: int(count) for count, word in COUNT.findall(last)})


def _written(directory, given):
    files = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        name = str(path.relative_to(directory))
        is_cache = {"__pycache__", ".pytest_cache"} & set(path.parts)
        if name == LAST_FAILED:
            files[name] = list(json.loads(_read(path)))
        elif not is_cache and path.read_text(errors="replace") != given.get(name):
            files[name] = _read(path).splitlines()
    return files | {name: ["(deleted)"] for name in given if not (directory / name).exists()}
