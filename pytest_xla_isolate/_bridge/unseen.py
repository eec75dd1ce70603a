"""The pytest process: finds the tests that exist only under the ``env`` that they ask for.

It collects under its own environment, so it would never run them, and nobody would miss them.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from .._config import state
from .._config.markers import original_names
from .._model import events


def unseen_tests(session: pytest.Session, collected: Sequence[events.Collected]) -> str | None:
    """The text of the run's failure, if there are any."""
    config = session.config
    if not collected or config.getoption("lf", False):
        return None
    directory = config.invocation_params.dir
    in_part = {directory / arg.partition("::")[0] for arg in config.args if "::" in arg}
    known = {(item.path, original_names(item)) for item in config.stash[state.COLLECTED]}
    unseen = {
        "::".join((os.path.relpath(found.file, directory), *names)): None
        for found in collected
        for names in found.tests
        if Path(found.file) not in in_part and (Path(found.file), names) not in known
    }
    if not unseen:
        return None
    listed = "".join(f"\n  {name}" for name in unseen)
    return (
        f"these tests exist only under their env, so they were never collected:{listed}"
        "\n\nGive their file that env in a rule, and run with --xla-isolate=imports. Or define them"
        " under every environment, with skipif where they cannot run."
    )
