"""A layer: a process that has what tests need, and is forked for each fork server.

A server kills all that is below it after each test, so it can have only one process at a time.
Ranks, tests that run at once and one that is forked ahead each need their own. They all get it from
one layer, so that an import, or a costly fixture, is paid for once.
"""

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import fork_server, forking, guardian
from .fork_server import NoServer, Work
from .wire import Channel


@dataclass(frozen=True)
class Branch:
    """Asks a layer for a fork server, under a guardian of its own. It comes with their sockets."""


class Layer:
    """Answers the requests on one channel."""

    def __init__(
        self,
        channel: Channel,
        prepare: Callable[[], Work],
        inherited: forking.InheritedState,
    ) -> None:
        """``prepare`` runs in each server."""
        self._channel = channel
        self._prepare = prepare
        self._inherited = inherited
        self._guardians: set[int] = set()
        forking.freeze()

    def serve(self, requests: Iterable[object]) -> None:
        """Answer ``Branch`` requests until they end, or something else is asked."""
        for _ in itertools.takewhile(lambda request: isinstance(request, Branch), requests):
            self._branch()

    def _branch(self) -> None:
        parent, channel = os.getpid(), self._channel
        self._guardians = {pid for pid in self._guardians if not os.waitpid(pid, os.WNOHANG)[0]}
        theirs, lifeline = (socket.socket(fileno=channel.descriptors.pop(0)) for _ in range(2))

        def be_branch() -> None:
            lifeline.close()
            fork_server.serve(theirs, self._prepare, self._inherited)

        def fork(body: Callable[[], None]) -> int:
            try:
                return forking.fork(body)
            except OSError as error:
                Channel(theirs, Branch).send(NoServer(str(error)))
                raise

        def start() -> int:
            with theirs:
                return fork(be_branch)

        def be_guardian() -> None:
            channel.close()
            for descriptor in channel.descriptors:  # of the next request
                os.close(descriptor)
            with contextlib.suppress(OSError):  # of its fork, which has been reported
                guardian.guard(parent, lifeline, None, start)

        with theirs, lifeline, contextlib.suppress(OSError):
            self._guardians.add(fork(be_guardian))
