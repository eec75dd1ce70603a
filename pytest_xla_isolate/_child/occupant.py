"""A test's process: takes its place among the ranks, on the backend that the host has."""

import importlib.util
import os

import pytest

from .. import _orders
from .._frameworks import cpu_ranks, releases, torch_xla
from .._frameworks.imports import when_imported


class Occupant:
    """Of the seat that the pytest process gave this one."""

    def __init__(self, seat: _orders.Seat) -> None:
        self.ranks = seat.ranks
        self.size = seat.size
        self._world: cpu_ranks.World | None = None
        when_imported(torch_xla.MODULE, releases.check)  # if only the test imports it
        if seat.spawned and seat.backend == "TPU":
            self._start_on_tpu(seat)
        elif seat.spawned:
            self._world = cpu_ranks.World(seat.directory, seat.ranks, seat.size, seat.hosts)
            when_imported(torch_xla.MODULE, self._world.attach)
        elif seat.backend == "CPU" and (count := seat.devices):
            when_imported(torch_xla.MODULE, lambda: cpu_ranks.provide_spawn(count, seat.directory))

    def _start_on_tpu(self, seat: _orders.Seat) -> None:
        # At once, and in every process: each one's runtime waits for all the others, and only
        # the runtime knows which rank a chip is.
        if importlib.util.find_spec(torch_xla.MODULE):
            self.ranks = torch_xla.start_rank(seat.process, seat.processes, seat.size)
            os.environ["RANK"] = str(self.ranks[0])

    def enter_thread(self, rank: int) -> None:
        """Give the calling thread that rank's device, before the body can import torch_xla."""
        if importlib.util.find_spec(torch_xla.MODULE):
            torch_xla.use_device(self.ranks.index(rank))

    def leave(self, rank: int) -> None:
        if self._world is not None:
            self._world.leave(rank)

    def end_round(self) -> None:
        """Called before and after teardown, so that its collectives never meet a body's."""
        if self._world is not None:
            self._world.end_test()


OCCUPANT = pytest.StashKey[Occupant]()
