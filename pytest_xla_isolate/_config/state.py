"""Any process: what the plugin keeps on pytest's ``Config``."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .._fork_safety import ForkSafety
from .._model.settings import Options

if TYPE_CHECKING:
    from .._model.baseline import Baseline
    from .._model.job import Source
    from .rules import Rules

OPTIONS = pytest.StashKey[Options]()
MARKS_ELSEWHERE = pytest.StashKey[set[str]]()  # that the processes which collect for us know
RULES: "pytest.StashKey[Rules]" = pytest.StashKey()  # if there is a file
BASELINE: "pytest.StashKey[Baseline]" = pytest.StashKey()  # if tests are to be held to one
FORK_SAFETY = pytest.StashKey[ForkSafety]()
ENVIRONMENT = pytest.StashKey[dict[str, str]]()  # before any test module was imported
COLLECTED = pytest.StashKey[list[pytest.Item]]()  # before any was deselected
COLLECTED_MARKS = pytest.StashKey[list[pytest.Mark]]()  # on a node: before hooks changed them
GLOBALS = pytest.StashKey[dict[Path, dict[str, object]]]()  # of the modules that were collected
IMPORTED: "pytest.StashKey[Source]" = pytest.StashKey()  # by another process that collected
COLLECTED_IN = pytest.StashKey[float]()  # seconds from the start of this process
HAS_THE_PLUGINS = pytest.StashKey[bool]()  # this is a lasting process, in which they do their work
COMPILING = pytest.StashKey[Counter[str]]()  # the run's total of ``Framework.compiling``
_TEST_PROCESS = pytest.StashKey[bool]()


def ruled_for(config: pytest.Config, file: Path) -> dict[str, Any]:
    """The keywords that rules give to that file as a whole."""
    return (config.stash[RULES].keywords_for(file) or {}) if RULES in config.stash else {}


def become_a_test_process(config: pytest.Config, imports_alone: bool = False) -> None:
    """Note it on the config. A pytest run inside the test would inherit an environment variable."""
    config.stash.setdefault(_TEST_PROCESS, imports_alone)


def is_a_test_process(config: pytest.Config) -> bool:
    """Whether this process runs isolated tests, or is a fork server for such processes."""
    return _TEST_PROCESS in config.stash


def imports_alone(config: pytest.Config) -> bool:
    """Whether this test process collects only its job's file, and is sent what hooks did to it."""
    return config.stash[_TEST_PROCESS] if is_a_test_process(config) else False


def is_an_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def sees_the_whole_run(config: pytest.Config) -> bool:
    """Whether this is the pytest process of a run without xdist, or xdist's controller."""
    return not (is_a_test_process(config) or is_an_xdist_worker(config))
