"""The process that collects: which tests are isolated, and with what settings."""

import difflib
import sys
from collections.abc import Iterable
from typing import NamedTuple

import pytest

from .. import _frameworks
from .._errors import Unsupported
from .._model.settings import Settings
from .markers import ISOLATED, SPAWN, is_marked, known_marks, settings_for
from .state import OPTIONS
from .values import SettingsError


class Selection(NamedTuple):
    """The collected tests that are ours to run, and those that cannot run at all."""

    isolated: dict[pytest.Item, Settings]
    refused: dict[pytest.Item, str]  # with the reason


def select(session: pytest.Session) -> Selection:
    options = session.config.stash[OPTIONS]
    isolated, refused = selection = Selection({}, {})
    names = {item: {mark.name for mark in item.iter_markers()} for item in session.items}
    misspelt = _misspellings(set().union(*names.values()), session.config)
    alike: dict[Settings, Settings] = {}  # one object serves many tests
    for item, own in names.items():
        try:
            if wrong := sorted(own & misspelt.keys()):
                raise SettingsError(
                    f"there is no marker {wrong[0]}: it is spelt {misspelt[wrong[0]]}"
                )
            if options.isolates_all or ((own or options.rules) and is_marked(item, options)):
                if options.isolate != "off":
                    refuse_other_systems(SettingsError)
                    _frameworks.check_releases()
                settings = settings_for(item, options)
                isolated[item] = alike.setdefault(settings, settings)
        except (SettingsError, Unsupported) as error:
            refused[item] = f"{item.nodeid}: {error}"
    return selection


def refuse_other_systems(error: type[Exception]) -> None:
    if not sys.platform.startswith("linux"):
        raise error(
            f"tests can be isolated only on Linux, and this is {sys.platform}."
            " To run them in the pytest process, pass --xla-isolate=off."
        )


def _misspellings(names: Iterable[str], config: pytest.Config) -> dict[str, str]:
    """The unregistered markers that nearly spell one of ours, each with the right spelling."""
    return {
        name: close[0]
        for name in set(names) - known_marks(config)
        # Without the "x", it is more likely the suite's own: "isolated", "spawned".
        if "x" in name.lower()
        and (close := difflib.get_close_matches(name.lower(), (ISOLATED, SPAWN), 1, 0.8))
    }
