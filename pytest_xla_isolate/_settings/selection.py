"""The pytest process: which of the collected tests are isolated, and which cannot run at all."""

import sys
from typing import NamedTuple

import pytest

from .. import _frameworks
from .._errors import Unsupported
from .lost_tests import misspellings
from .options import OPTIONS
from .per_test import Settings, is_marked, settings_for
from .values import SettingsError


class Selection(NamedTuple):
    isolated: dict[pytest.Item, Settings]
    refused: dict[pytest.Item, str]  # with the reason


def select(session: pytest.Session) -> Selection:
    options = session.config.stash[OPTIONS]
    isolated, refused = selection = Selection({}, {})
    names = {item: {mark.name for mark in item.iter_markers()} for item in session.items}
    misspelt = misspellings(set().union(*names.values()), session.config)
    for item, own in names.items():
        try:
            if wrong := sorted(own & misspelt.keys()):
                raise SettingsError(
                    f"there is no marker {wrong[0]}: it is spelt {misspelt[wrong[0]]}"
                )
            if options.isolate == "all" or (own and is_marked(item, options)):
                if sys.platform == "win32":
                    raise SettingsError("tests cannot be isolated on Windows")
                if options.isolate != "off":
                    _frameworks.check_releases()
                isolated[item] = settings_for(item, options)
        except (SettingsError, Unsupported) as error:
            refused[item] = f"{item.nodeid}: {error}"
    return selection


def meets_other_hosts(config: pytest.Config, isolated: dict[pytest.Item, Settings]) -> bool:
    """A pod that only the environment names is met only for the sake of an xla_spawn test."""
    options = config.stash[OPTIONS]
    wanted = options.pod_was_given or any(each.spawn for each in isolated.values())
    return bool(options.pod) and wanted and options.isolate != "off"


class Refusals:
    """A plugin, registered only if there are any."""

    def __init__(self, refused: dict[pytest.Item, str]) -> None:
        self._refused = refused

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item in self._refused:
            pytest.fail(self._refused[item], pytrace=False)
