"""The pytest process: its hold on a template, and on the guardian above it."""

import contextlib
import os
import selectors
import signal
import socket
import traceback
import warnings
from collections.abc import Callable

import psutil

from . import forking, guardian, shutdown, tree
from .template import Reply, Server, Work
from .wire import Channel

_SEND_LIMIT = 10.0  # a stopped template must not block us


def _fork(body: Callable[[], None]) -> int:
    """The child never returns: it would unwind into a second copy of the pytest run."""
    if pid := os.fork():
        return pid
    try:
        body()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Template:
    def __init__(self, scratch: str, prepare: Callable[[], Work] | None) -> None:
        """Fork this process now. ``prepare`` runs in the template; without it, it cannot fork.

        ``scratch`` is removed if this process dies.
        """
        self.can_fork = prepare is not None
        parent, filters = os.getpid(), warnings.filters[:]

        def be_guardian() -> None:
            warnings.filters[:] = filters  # type: ignore[index]
            ours.close()
            self._lifeline.close()
            guardian.guard(parent, lifeline, scratch, start_template)

        def start_template() -> int:
            with theirs:
                return _fork(be_template)

        def be_template() -> None:
            lifeline.close()
            shutdown.forget_inherited_handlers()
            Server(theirs, prepare() if prepare else None, inheritance).serve()

        with contextlib.ExitStack() as on_error, warnings.catch_warnings():
            # Python and JAX warn of any fork beside a thread. Our caller has looked closer.
            warnings.simplefilter("ignore")
            ours, theirs = map(on_error.enter_context, socket.socketpair())
            self._lifeline, lifeline = map(on_error.enter_context, socket.socketpair())
            inheritance = forking.prepare()
            self._guardian = _fork(be_guardian)
            on_error.pop_all()
        theirs.close()
        lifeline.close()
        self.channel = Channel(ours, Reply)
        ours.settimeout(_SEND_LIMIT)
        self._lifeline.setblocking(False)
        self.pid: int | None = None  # known once it has started something
        self._closed = False

    def is_alive(self) -> bool:
        """Between groups a template says nothing, so anything to read is its end."""
        return not self._closed and not _readable(self.channel.socket, 0)

    def hold(self, descriptors: list[int]) -> None:
        """Keep these open for as long as any process lives, even if this one is killed."""
        with contextlib.suppress(OSError):  # the guardian was killed
            socket.send_fds(self._lifeline, [guardian.HOLD], descriptors)

    def processes(self) -> list[psutil.Process]:
        """All that the template started, and their descendants."""
        return [] if self._closed or self.pid is None else tree.descendants(self.pid)

    def close(self) -> None:
        """Return once the template and all below it are gone."""
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(OSError):
            self._lifeline.send(guardian.DISMISSED)
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        if not _readable(self._lifeline, tree.KILL_LIMIT + 2):
            stuck = [*tree.descendants(self._guardian), psutil.Process(self._guardian)]
            tree.send(stuck, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # an in-process test may have reaped it
            os.waitpid(self._guardian, 0)
        self.channel.close()
        self._lifeline.close()


def _readable(connection: socket.socket, timeout: float) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(timeout))
