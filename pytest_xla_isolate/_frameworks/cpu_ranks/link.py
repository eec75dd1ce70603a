"""A rank's process: swaps bytes with other ranks through the world's directory.

    bell-RANK           a FIFO that the rank sleeps on. It has a reader while the rank lives
    TEST/journal        every call and departure, one line each. O_APPEND gives them one order
    TEST/RANK-GROUP-N   the bytes of a call

There is no connection to set up, no port and no thread, and nothing blocks but one poll(),
which a signal interrupts. A rank may be tests ahead of the others, or not have started yet.
"""

import contextlib
import errno
import json
import os
import select
import shutil
import threading
from collections.abc import Iterable

from . import call_site
from .board import Board, Call, Departure, Outcome
from .errors import CollectiveError

# A rank that dies rings no bell, so one that waits looks this often.
_PULSE_MS = 500


class Link:
    def __init__(self, directory: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._directory = directory
        self._one_call = threading.Lock()
        self._round = _Round(directory, 0)
        # Named only once it has its reader, or a peer could take this rank for dead.
        path = self._bell_of(rank)
        os.mkfifo(f"{path}.new", 0o600)
        self._bell: int | None = os.open(f"{path}.new", os.O_RDWR | os.O_NONBLOCK)
        os.rename(f"{path}.new", path)
        os.register_at_fork(after_in_child=self._disown)

    def exchange(self, members: Iterable[int], what: str, data: bytes) -> dict[int, bytes]:
        """Wait for all members to make the same call, and return the data of each."""
        __tracebackhide__ = True
        if self._bell is None:
            raise CollectiveError(f"{what} was called in a fork of rank {self.rank}, not a rank.")
        group = tuple(sorted(members))
        if group == (self.rank,):
            return {self.rank: data}
        where = call_site.describe()
        with self._one_call:
            current = self._round
            try:
                payload = current.store(self.rank, group, data)
                self._post(current, Call(self.rank, group, what, where, payload, len(data)))
                outcome = self._wait(current, self._bell)
            except BaseException:
                # The open call must not be paired with whatever the others do next.
                self._post(current, Departure(self.rank, "was interrupted in a collective"))
                raise
            if isinstance(outcome, CollectiveError):
                raise outcome
            return {c.rank: data if c.rank == self.rank else current.load(c) for c in outcome}

    def leave(self) -> None:
        if self._bell is not None:
            self._post(self._round, Departure(self.rank, "finished its test"))

    def end_test(self) -> None:
        if self._bell is None:
            return
        self.leave()
        ended = self._round
        self._round = _Round(self._directory, ended.number + 1)
        ended.close(self.size)

    def _wait(self, current: "_Round", bell: int) -> Outcome:
        poll = select.poll()
        poll.register(bell, select.POLLIN)
        while (outcome := current.outcomes.pop(self.rank, None)) is None:
            if current is not self._round:
                return CollectiveError("The test ended while one of its threads was in this call.")
            if poll.poll(_PULSE_MS):
                os.read(bell, 4096)
            else:
                for peer in current.awaited(self.rank):
                    if not self._ring(peer, b""):
                        self._post(current, Departure(peer, "died"))
            current.catch_up(self.rank)
        return outcome

    def _post(self, current: "_Round", event: Call | Departure) -> None:
        current.append(event)
        for rank in current.catch_up(self.rank):
            self._ring(rank, b"!")

    def _ring(self, rank: int, sound: bytes) -> bool:
        """False if the rank has died."""
        try:
            bell = os.open(self._bell_of(rank), os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            return error.errno != errno.ENXIO
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(bell, sound)
        os.close(bell)
        return True

    def _bell_of(self, rank: int) -> str:
        return os.path.join(self._directory, f"bell-{rank}")

    def _disown(self) -> None:
        # A data loader's worker, say, must not keep a dead rank looking alive.
        if self._bell is not None:
            os.close(self._bell)
            self._bell = None


class _Round:
    """One rank's view of one test's files."""

    def __init__(self, directory: str, number: int) -> None:
        self.number = number
        self.outcomes: dict[int, Outcome] = {}
        self._path = os.path.join(directory, f"test-{number}")
        self._board = Board()
        self._read = 0
        self._reading = threading.Lock()
        self._groups: dict[tuple[int, ...], tuple[int, int]] = {}

    def append(self, event: Call | Departure) -> None:
        self._write("journal", json.dumps(event).encode() + b"\n", os.O_APPEND)

    def catch_up(self, me: int) -> set[int]:
        """Replay what is new in the journal. Returns the other ranks whose wait has ended."""
        woken: set[int] = set()
        with self._reading, open(os.path.join(self._path, "journal"), "rb") as journal:
            journal.seek(self._read)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                settled = self._board.apply(_parse(line))
                woken.update(settled)
                if me in settled:
                    self.outcomes[me] = settled[me]
        return woken - {me}

    def awaited(self, rank: int) -> list[int]:
        with self._reading:
            return self._board.awaited(rank)

    def store(self, rank: int, group: tuple[int, ...], data: bytes) -> str:
        # Two files per group, in turn: a member that has joined call n+1 has read those of call n.
        index, calls = self._groups.get(group, (len(self._groups), 0))
        self._groups[group] = index, calls + 1
        # An interrupted call may have left an outcome behind.
        self.outcomes.clear()
        name = f"{rank}-{index}-{calls % 2}"
        if data:
            self._write(name, data)
        return name

    def load(self, call: Call) -> bytes:
        if not call.length:
            return b""
        with open(os.path.join(self._path, call.payload), "rb") as file:
            return file.read(call.length)

    def close(self, size: int) -> None:
        """The last rank to get here removes the files."""
        if self._write("closed", b".", os.O_APPEND) == size:
            shutil.rmtree(self._path, ignore_errors=True)

    def _write(self, name: str, data: bytes, flags: int = 0) -> int:
        """Returns the offset at which the data ends."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path)
        # No O_TRUNC: ext4 writes a truncated file to disk when it is closed.
        file = os.open(os.path.join(self._path, name), os.O_WRONLY | os.O_CREAT | flags, 0o600)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(file, rest) :]
            return os.lseek(file, 0, os.SEEK_CUR)
        finally:
            os.close(file)


def _parse(line: bytes) -> Call | Departure:
    fields = json.loads(line)
    if len(fields) == len(Departure._fields):
        return Departure(*fields)
    fields[1] = tuple(fields[1])
    return Call(*fields)
