"""The pytest process under ``--xla-isolate=shared``: keeps conftest files off the device.

It gives itself the variables that choose the CPU. The processes that it starts get the user's.
"""

import json
import os

import pytest

from .. import _frameworks
from .._config import state
from .._devices import discovery

# In the environment, because xdist's workers inherit that, and have to undo it as well.
_USERS = "XLA_ISOLATE_USERS_VARIABLES"


def begin(config: pytest.Config) -> None:
    config.stash.setdefault(state.ENVIRONMENT, dict(os.environ))
    discovery.settle(discovery.host())
    users = {name: os.environ.get(name) for name in _frameworks.cpu_variables(None)}
    os.environ[_USERS] = json.dumps(users)
    config.add_cleanup(end)
    for framework in _frameworks.ALL:
        framework.keep_on_the_cpu()


def end() -> None:
    """Put the user's variables back, except those that have been changed since ``begin``."""
    ours, users = _frameworks.cpu_variables(None), json.loads(os.environ.pop(_USERS, "{}"))
    for name, value in users.items():
        if os.environ.get(name) == ours[name]:
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
    for framework in _frameworks.ALL if users else ():
        framework.follow({})
