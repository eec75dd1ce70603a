"""The pytest process: the command and environment that repeat its start in a new interpreter."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import pytest

from .. import _orders
from .._devices import discovery, hosts
from .._process import wire
from .._process.fork_server import Changes

# This package may have been found through a path that only the pytest process has.
_CODE = "import sys; sys.path += {!r}; from pytest_xla_isolate._child.fresh import main; main()"


class Interpreters:
    def __init__(self, config: pytest.Config, for_ranks: bool) -> None:
        self._config = config
        self._for_ranks = for_ranks
        # As collection left them. In-process tests may change both.
        self._environment = dict(os.environ)
        self._sys_path = [str(entry) for entry in sys.path]

    def changes(self) -> Changes:
        """From this process's environment as it is now."""
        # One hash seed for all, so that they agree on the order of parameters taken from a set.
        seed = self._environment.get("PYTHONHASHSEED", "")
        return {
            **dict.fromkeys(os.environ),
            **self._environment,
            "PYTHONHASHSEED": seed if seed.isdigit() else "1",
        }

    def command(self, scratch: str, files: Iterable[Path], as_template: bool) -> list[str]:
        invocation = self._config.invocation_params
        options = vars(self._config.option)
        boot = _orders.Boot(
            args=[os.fspath(argument) for argument in invocation.args],
            plugins=[plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            argv=[str(argument) for argument in sys.argv],
            sys_path=self._sys_path,
            directory=str(invocation.dir),
            files=[str(file) for file in files],
            host=hosts.to_plain(discovery.host()),
            # Plugins such as pytest-randomly draw one when they start.
            seeds={k: v for k, v in options.items() if k.endswith("seed") and type(v) is int},
            workerinput=wire.plain(getattr(self._config, "workerinput", None)),
            as_template=as_template,
            for_ranks=self._for_ranks,
        )
        boot_file = Path(scratch, "boot")
        boot_file.write_bytes(wire.encode(boot))
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        home = [str(Path(__file__).parents[2])]
        return [sys.executable, *flags, "-c", _CODE.format(home), str(boot_file)]
