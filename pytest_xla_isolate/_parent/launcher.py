"""The pytest process: starts a test's processes, by a fork of the template or afresh."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from .. import _compat, _events, _orders
from .._child.runner import prepare_template
from .._devices import hosts
from .._options import LOCK_DIR_VARIABLE, OPTIONS
from .._process import wire
from .._process.group import Group
from .._process.handle import Template
from .._process.template import Work
from .._settings import Settings
from .devices import Allotment

# This package may have been found through a path that only the pytest process has.
_FRESH = "import sys; sys.path += {!r}; from pytest_xla_isolate._child.fresh import main; main()"


class Launcher:
    def __init__(self, session: pytest.Session, hazard: str | None, for_ranks: bool) -> None:
        """Call this before any test has run: it forks the template."""
        self._config = config = session.config
        self._start = config.stash[OPTIONS].start
        self._serials = itertools.count()
        # As collection left them. In-process tests may change both.
        self._environment = dict(os.environ)
        self._sys_path = [str(entry) for entry in sys.path]
        self._basetemp: Path | None = None
        self._scratch = ""
        self._template: Template | None = None
        self.why_not_fork = hazard if self._start == "auto" else None
        forks = self._start != "fresh" and not self.why_not_fork and sys.platform == "linux"
        try:
            self._new_template(
                functools.partial(prepare_template, session, for_ranks) if forks else None
            )
        except OSError as error:  # each test tries again, and fails with the cause
            self.why_not_fork = f"the template process could not be started: {error}"

    def _new_template(self, prepare: Callable[[], Work] | None) -> Template:
        self._basetemp = _compat.basetemp(self._config)
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="xla-isolate-")
        self._template = Template(self._scratch, prepare)
        return self._template

    def _live_template(self) -> Template:
        if self._template is not None:
            if self._template.is_alive():
                return self._template
            if self._template.can_fork:
                self.why_not_fork = "the template process was lost"
            self._template.close()
        # By now this process has run tests, so a copy of it may only start new interpreters.
        return self._new_template(None)

    def launch(self, item: pytest.Item, settings: Settings, allotment: Allotment) -> Group:
        """Raises OSError."""
        template = self._live_template()
        os.makedirs(self._scratch, 0o700, exist_ok=True)  # a test may have emptied $TMPDIR
        if template.can_fork and not settings.fresh and not settings.env:
            command, descriptors, base = None, [], {}
        else:
            command, descriptors = self._command(item), _compat.terminal_descriptors(self._config)
            base = self._fresh_environment()
        # A pytest run inside the test is already covered by the test's lease.
        base[LOCK_DIR_VARIABLE] = os.path.join(self._scratch, "nested-locks")
        changes = [base | own | dict(settings.env) for own in allotment.variables]
        template.hold(allotment.lease.descriptors)
        group = Group(template, self._scratch, changes, command, descriptors, _events.Sent)
        junit, plan = _compat.junit(self._config), allotment.plan
        for index, ranks in enumerate(plan.ranks):
            # One each, or a session fixture's mktemp(numbered=False) would work only once.
            group.tell(
                index, _orders.Prepare(os.getpid(), self.new_temporary(), junit and junit.family)
            )
            seat = _orders.Seat(
                backend=allotment.host.kind,
                spawned=plan.spawn,
                ranks=ranks,
                size=plan.size,
                process=index,
                processes=len(plan.ranks),
                devices=plan.devices,
                directory=group.directory,
            )
            group.tell(index, seat)
        return group

    @property
    def basetemp(self) -> Path | None:
        return self._basetemp

    def new_temporary(self) -> str | None:
        """An unused name in pytest's base temporary directory."""
        return f"{self._basetemp}/xla-{next(self._serials)}" if self._basetemp else None

    def _fresh_environment(self) -> dict[str, str | None]:
        # One hash seed for all, so that they agree on the order of parameters taken from a set.
        seed = self._environment.get("PYTHONHASHSEED", "")
        return {
            **dict.fromkeys(os.environ),
            **self._environment,
            "PYTHONHASHSEED": seed if seed.isdigit() else "1",
        }

    def _command(self, item: pytest.Item) -> list[str]:
        invocation = self._config.invocation_params
        options = vars(self._config.option)
        boot = _orders.Boot(
            args=[os.fspath(argument) for argument in invocation.args],
            plugins=[plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            argv=[str(argument) for argument in sys.argv],
            sys_path=self._sys_path,
            directory=str(invocation.dir),
            files=[str(item.path)],
            host=hosts.to_plain(hosts.host()),
            # Plugins such as pytest-randomly draw one when they start.
            seeds={k: v for k, v in options.items() if k.endswith("seed") and type(v) is int},
            workerinput=wire.plain(getattr(self._config, "workerinput", None)),
        )
        boot_file = Path(self._scratch, "boot")
        boot_file.write_bytes(wire.encode(boot))
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        home = [str(Path(__file__).parents[2])]
        return [sys.executable, *flags, "-c", _FRESH.format(home), str(boot_file)]

    def close(self) -> None:
        if self._template is not None:
            self._template.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
