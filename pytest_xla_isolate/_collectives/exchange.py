"""A CPU rank's process: swaps bytes with other ranks through a directory.

    wakeup-RANK         a FIFO that the rank sleeps on. It has a reader while the rank lives
    TEST/journal        every call and departure, one line each. O_APPEND gives them one order
    TEST/RANK-GROUP-N   the bytes of a call

gloo's waits cannot be interrupted, and it shows a mismatch only as a timeout. Here there is no
connection to set up, no port and no thread, and nothing blocks but one poll(), which a signal
interrupts. A rank may be tests ahead of the others, or not have started yet.
"""

import contextlib
import errno
import io
import json
import os
import select
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence

from .._errors import CollectiveError, OutlivedItsTest
from .._frameworks.user_lines import call_site
from .matching import FINISHED, Call, CollectiveMatcher, Departure, Match

# A rank that dies wakes nobody, so one that waits looks this often.
_CHECK_PEERS_MS = 100


class Link:
    """One rank's connection to the others."""

    def __init__(self, directory: str, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._directory = directory
        self._one_call = threading.Lock()
        self._journal = _Journal(directory, 0)
        # Named only once it has its reader, or a peer could take this rank for dead.
        path = self._fifo_of(rank)
        os.mkfifo(f"{path}.new", 0o600)
        self._fifo: int | None = os.open(f"{path}.new", os.O_RDWR | os.O_NONBLOCK)
        os.rename(f"{path}.new", path)
        os.register_at_fork(after_in_child=self._disown)

    def exchange(self, members: Iterable[int], what: str, data: bytes) -> dict[int, bytes]:
        """Wait for all members to make the same call, and return the data of each."""
        __tracebackhide__ = True
        call = Call(self.rank, tuple(sorted(members)), what, call_site())
        with self.meet(call, [memoryview(data)]) as others:
            found = {self.rank: data} | {rank: file.read() for rank, file in others.items()}
        return dict(sorted(found.items()))

    @contextlib.contextmanager
    def meet(
        self, call: Call, data: Sequence[memoryview]
    ) -> Iterator[dict[int, io.BufferedIOBase]]:
        """Wait as ``exchange`` does, and give the others' data as files to read in the block."""
        __tracebackhide__ = True
        if self._fifo is None:
            raise CollectiveError(
                f"{call.what} was called in a fork of rank {self.rank}, not a rank."
            )
        if call.members == (self.rank,):
            yield {}
            return
        with self._one_call:
            journal = self._journal
            try:
                name = journal.store(self.rank, call.members, data)
                self._post(journal, call._replace(payload=name))
                matched = self._wait(journal, self._fifo)
            except BaseException:
                # The open call must not be paired with whatever the others do next.
                self._post(journal, Departure(self.rank, "was interrupted in a collective"))
                raise
            if isinstance(matched, CollectiveError):
                raise matched
            with contextlib.ExitStack() as files:
                others = (peer for peer in matched if peer.rank != self.rank)
                yield {peer.rank: files.enter_context(journal.open(peer)) for peer in others}

    def leave(self) -> None:
        if self._fifo is not None:
            self._post(self._journal, Departure(self.rank, FINISHED))

    def end_test(self) -> None:
        if self._fifo is None:
            return
        self.leave()
        ended = self._journal
        self._journal = _Journal(self._directory, ended.number + 1)
        ended.close(self.size)

    def _wait(self, journal: "_Journal", fifo: int) -> Match:
        poll = select.poll()
        poll.register(fifo, select.POLLIN)
        while (matched := journal.matches.pop(self.rank, None)) is None:
            if journal is not self._journal:
                return OutlivedItsTest("The test ended while one of its threads was in this call.")
            if poll.poll(_CHECK_PEERS_MS):
                os.read(fifo, 4096)
            else:
                for peer in journal.awaited(self.rank):
                    if not self._wake(peer, b""):
                        self._post(journal, Departure(peer, "died"))
            journal.catch_up(self.rank)
        return matched

    def _post(self, journal: "_Journal", event: Call | Departure) -> None:
        journal.append(event)
        for rank in journal.catch_up(self.rank):
            self._wake(rank, b"!")

    def _wake(self, rank: int, byte: bytes) -> bool:
        """Write to a rank's FIFO. Return False if the rank has died."""
        try:
            fifo = os.open(self._fifo_of(rank), os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            return error.errno != errno.ENXIO
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(fifo, byte)
        os.close(fifo)
        return True

    def _fifo_of(self, rank: int) -> str:
        return os.path.join(self._directory, f"wakeup-{rank}")

    def _disown(self) -> None:
        # A data loader's worker, say, must not keep a dead rank looking alive.
        if self._fifo is not None:
            os.close(self._fifo)
            self._fifo = None


class _Journal:
    """One rank's view of one test's files."""

    def __init__(self, directory: str, number: int) -> None:
        self.number = number
        self.matches: dict[int, Match] = {}
        self._path = os.path.join(directory, f"test-{number}")
        self._matcher = CollectiveMatcher()
        self._read = 0
        self._reading = threading.Lock()
        self._groups: dict[tuple[int, ...], tuple[int, int]] = {}

    def append(self, event: Call | Departure) -> None:
        self._write("journal", [json.dumps(event).encode() + b"\n"], os.O_APPEND)

    def catch_up(self, me: int) -> set[int]:
        """Replay what is new in the journal. Returns the other ranks whose wait has ended."""
        woken: set[int] = set()
        with self._reading, open(os.path.join(self._path, "journal"), "rb") as file:
            file.seek(self._read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read += len(line)
                settled = self._matcher.apply(_parse(line))
                woken.update(settled)
                if me in settled:
                    self.matches[me] = settled[me]
        return woken - {me}

    def awaited(self, rank: int) -> list[int]:
        with self._reading:
            return self._matcher.awaited(rank)

    def store(self, rank: int, group: tuple[int, ...], data: Sequence[memoryview]) -> str:
        # Two files per group, in turn: a member that has joined call n+1 has read those of call n.
        index, calls = self._groups.get(group, (len(self._groups), 0))
        self._groups[group] = index, calls + 1
        # An interrupted call may have left a match behind.
        self.matches.clear()
        name = f"{rank}-{index}-{calls % 2}"
        if not any(data):
            return ""
        self._write(name, data)
        return name

    def open(self, call: Call) -> io.BufferedIOBase:
        path = os.path.join(self._path, call.payload)
        return open(path, "rb") if call.payload else io.BytesIO()

    def close(self, size: int) -> None:
        """Note that this rank is done. The last rank to do so removes the files."""
        if self._write("closed", [b"."], os.O_APPEND) == size:
            shutil.rmtree(self._path, ignore_errors=True)

    def _write(self, name: str, data: Iterable[bytes | memoryview], flags: int = 0) -> int:
        """Write to one of the test's files, and return the offset at which the data ends."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path)
        # No O_TRUNC: ext4 writes a file that was emptied to disk when it is closed.
        file = os.open(os.path.join(self._path, name), os.O_WRONLY | os.O_CREAT | flags, 0o600)
        try:
            for chunk in data:
                rest = memoryview(chunk)
                while rest:
                    rest = rest[os.write(file, rest) :]
            end = os.lseek(file, 0, os.SEEK_CUR)
            if not flags & os.O_APPEND:
                os.ftruncate(file, end)  # or a longer call's bytes would be left
            return end
        finally:
            os.close(file)


def _parse(line: bytes) -> Call | Departure:
    fields = json.loads(line)
    if len(fields) == len(Departure._fields):
        return Departure(*fields)
    fields[1] = tuple(fields[1])
    return Call(*fields)
