"""The pytest process: starts a test's processes, and gives each its first orders."""

import itertools
import os
from pathlib import Path

import pytest

from .. import _compat, _events, _orders
from .._options import LOCK_DIR_VARIABLE
from .._process.group import Group
from .._settings import Settings
from .devices import Allotment
from .templates import Templates


class Launcher:
    def __init__(self, config: pytest.Config, templates: Templates) -> None:
        self._config = config
        self._templates = templates
        self._serials = itertools.count()
        self.basetemp: Path | None = None

    def launch(self, item: pytest.Item, settings: Settings, allotment: Allotment) -> Group:
        """Raises OSError."""
        self.basetemp = _compat.basetemp(self._config)
        templates, scratch = self._templates, self._templates.scratch()
        if template := templates.to_fork(item, settings):
            command, descriptors, base = None, [], {}
        else:
            template = templates.to_execute()
            command = templates.interpreters.command(scratch, [item.path], as_template=False)
            descriptors, base = (
                _compat.terminal_descriptors(self._config),
                templates.interpreters.changes(),
            )
        # A pytest run inside the test is already covered by the test's lease.
        base[LOCK_DIR_VARIABLE] = os.path.join(scratch, "nested-locks")
        changes = [base | own | dict(settings.env) for own in allotment.variables]
        template.hold(allotment.lease.descriptors)
        group = Group(template, scratch, changes, command, descriptors, _events.Sent)
        junit, plan = _compat.junit(self._config), allotment.plan
        for index, ranks in enumerate(plan.ranks):
            # One each, or a session fixture's mktemp(numbered=False) would work only once.
            prepare = _orders.Prepare(os.getpid(), self.new_temporary(), junit and junit.family)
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
            group.tell(index, prepare)
            group.tell(index, seat)
        return group

    def new_temporary(self) -> str | None:
        """An unused name in pytest's base temporary directory."""
        return f"{self.basetemp}/xla-{next(self._serials)}" if self.basetemp else None
