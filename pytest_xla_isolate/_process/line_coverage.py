"""Any process: brings the lines that coverage.py measures in our processes back to pytest's.

Under ``coverage run`` a fork would write over the pytest process's data file, and a new interpreter
would measure nothing. So each saves to a file of its own in the run's scratch directory, and the
pytest process adds those to its data. pytest-cov starts in every interpreter and combines its own
files, so for it a process only has to save.
"""

import contextlib
import glob
import os
import pickle
import sys
from typing import Any

_NAME = "coverage"


def _current() -> Any:
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage and coverage.current()


class Measurement:
    """The measurement of coverage.py that is under way in the pytest process."""

    def __init__(self, coverage: Any) -> None:
        self._coverage = coverage
        self.settings = pickle.dumps(coverage.config)

    @classmethod
    def find(cls) -> "Measurement | None":
        return cls(coverage) if (coverage := _current()) else None

    def gather(self, directory: str) -> None:
        """Take in what has been saved there."""
        from coverage import CoverageData, CoverageException

        data = self._coverage._data  # get_data() would warn that there is none yet
        for path in glob.glob(os.path.join(glob.escape(directory), f"{_NAME}.*")):
            part = CoverageData(path)
            with contextlib.suppress(CoverageException):  # its process was killed as it saved
                part.read()
                data.update(part)
        # It warns of each source package that this process has not imported.
        files = [f"/{os.path.splitext(file)[0]}/" for file in data.measured_files()]
        unseen = self._coverage._inorout.source_pkgs_unmatched
        for package in list(unseen):
            if any(f"/{package.replace('.', '/')}/" in file for file in files):
                unseen.remove(package)


def start(settings: bytes, directory: str) -> None:
    """In a new interpreter: measure as the pytest process does."""
    from coverage import Coverage

    if automatic := _current():  # begun by a variable, and without the command line's options
        automatic.stop()
    coverage = Coverage(config_file=False)
    config = coverage.config = pickle.loads(settings)
    config.data_file, config.parallel = os.path.join(directory, _NAME), True
    # That patch only sets a variable, which we have inherited with the user's data file in it.
    config.patch = [name for name in getattr(config, "patch", ()) if name != "subprocess"]
    coverage.start()


def save_into(directory: str) -> None:
    """Whoever saves from now on, here or in a fork, does so where ``gather`` looks."""
    if coverage := _current():
        path, data = os.path.join(directory, _NAME), coverage._data
        coverage.config.data_file, coverage.config.parallel = path, True
        data._basename, data._suffix = path, True
        data._reset()
        data._choose_filename()
        do_not_warn(coverage)


def save() -> None:
    if coverage := _current():
        do_not_warn(coverage)
        coverage.stop()
        coverage.save()


def do_not_warn(coverage: Any) -> None:
    """A process that has only a part of the run's lines cannot tell that any are missing."""
    coverage._warn_no_data = coverage._warn_unimported_source = False
