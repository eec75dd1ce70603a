"""The pytest process: starts a test's processes, and gives each its first order."""

import contextlib
import itertools
import os
from pathlib import Path

import pytest

from .. import _events, _orders
from .._compat import get_basetemp, junit_writer, terminal_descriptors
from .._process.fork_server import Changes
from .._process.group import Group
from .._process.handle import ForkServer
from .._settings.options import LOCK_DIR_VARIABLE
from .._settings.per_test import Settings
from .devices import Allotment
from .templates import Templates


class Launcher:
    def __init__(self, config: pytest.Config, templates: Templates) -> None:
        self._config = config
        self._templates = templates
        self._serials = itertools.count()
        self._spare: Group | None = None
        self.basetemp: Path | None = None

    def launch(self, item: pytest.Item, settings: Settings, allotment: Allotment) -> Group:
        """Raises OSError."""
        self.basetemp = get_basetemp(self._config)
        # A pytest run inside the test is already covered by the test's lease.
        nested = {LOCK_DIR_VARIABLE: os.path.join(self._templates.scratch(), "nested-locks")}
        changes = [nested | own | dict(settings.env) for own in allotment.variables]
        group = self._take_spare(settings, len(changes)) or self._start(item, settings, changes)
        group.template.hold(allotment.lease.descriptors)
        junit, plan = junit_writer(self._config), allotment.plan
        for index, ranks in enumerate(plan.ranks):
            seat = _orders.Seat(
                pytest_pid=os.getpid(),
                changes=changes[index],
                # One each, or a session fixture's mktemp(numbered=False) would work only once.
                basetemp=self.new_temporary(),
                junit_family=junit and junit.family,
                backend=allotment.host.kind,
                spawned=plan.spawn,
                ranks=ranks,
                size=plan.size,
                process=index,
                processes=len(plan.ranks),
                devices=plan.devices,
                hosts=plan.hosts,
                directory=allotment.directory or group.directory,
            )
            group.tell(index, seat)
        return group

    def _start(self, item: pytest.Item, settings: Settings, changes: list[Changes]) -> Group:
        templates, scratch = self._templates, self._templates.scratch()
        if template := templates.to_fork(item, settings):
            return self._fork(template, len(changes))
        template = templates.to_execute()
        command = templates.interpreters.command(scratch, [item.path], as_template=False)
        base = templates.interpreters.changes()
        changes = [base | own for own in changes]
        terminal = terminal_descriptors(self._config)
        return Group(template, scratch, changes, command, terminal, _events.Sent)

    def _fork(self, template: ForkServer, size: int) -> Group:
        return Group(template, self._templates.scratch(), [{}] * size, None, [], _events.Sent)

    def fork_ahead(self, like: Group) -> None:
        """For the next test, while this one runs. The fork touches no device before its orders."""
        templates = self._templates
        if len(like.members) >= (os.cpu_count() or 1):
            return  # no core is idle, so it would only slow this test down
        if (
            not self._spare
            and templates.is_twin(like.template)
            and (twin := templates.twin(other_than=like.template))
        ):
            with contextlib.suppress(OSError):  # the next test will meet it again
                self._spare = self._fork(twin, len(like.members))

    def _take_spare(self, settings: Settings, size: int) -> Group | None:
        spare = self._spare
        if (
            spare
            and len(spare.members) == size
            and not (settings.env or settings.fresh)
            and spare.is_intact()
        ):
            self._spare = None
            return spare
        self.close()
        return None

    def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.discard()

    def new_temporary(self) -> str | None:
        """An unused name in pytest's base temporary directory."""
        return f"{self.basetemp}/xla-{next(self._serials)}" if self.basetemp else None
