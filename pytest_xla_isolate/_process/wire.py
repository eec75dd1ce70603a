"""Any process: messages between our processes, over a Unix socket.

A message is a dataclass whose fields hold builtins. Pickle would import the sender's modules
in the reader, which could start a device runtime there; JSON turns tuples into lists. So the
fields are marshalled, behind a checksum: a test can write to any descriptor, and marshal must
never see damaged bytes.
"""

import marshal
import os
import socket
import struct
import threading
import typing
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

_MAGIC = b"xla\x01"
_HEADER = struct.Struct("<4sQI")
_MAX_DESCRIPTORS = 253  # the kernel's limit for one message
_MAX_DEPTH = 40
_ATOMS = (int, float, type(None), bool, bytes)


class Garbled(Exception):
    """The bytes received are not a message."""


def plain(value: object, outer: tuple[int, ...] = ()) -> Any:
    """Keep the builtins in ``value``, and make text of everything else."""
    if type(value) in _ATOMS or (type(value) is str and value.isascii()):
        return value
    if (
        isinstance(value, (dict, list, tuple))
        and len(outer) < _MAX_DEPTH
        and id(value) not in outer
    ):
        outer += (id(value),)
        if isinstance(value, dict):
            return {  # every report comes through here, so what is plain already costs no call
                (key if type(key) is str and key.isascii() else plain(key, outer)): (
                    part if type(part) in _ATOMS else plain(part, outer)
                )
                for key, part in value.items()
            }
        parts = [plain(part, outer) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return text(value)


def text(value: object) -> str:
    """``str(value)``, but it never raises, and it can be written as UTF-8."""
    try:
        string = value if type(value) is str else str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"
    if type(string) is str and string.isascii():
        return string
    return string.encode(errors="backslashreplace").decode()


def encode(message: object) -> bytes:
    payload = marshal.dumps((type(message).__name__, vars(message)))
    return _HEADER.pack(_MAGIC, len(payload), zlib.crc32(payload)) + payload


class Decoder:
    """Cuts a stream of bytes into messages of the given class, or union of classes."""

    def __init__(self, expected: object) -> None:
        classes: Any = typing.get_args(expected) or [expected]
        self._classes = {cls.__name__: cls for cls in classes}
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            magic, size, checksum = _HEADER.unpack_from(self._buffer)
            if magic != _MAGIC:
                raise Garbled
            end = _HEADER.size + size
            if len(self._buffer) < end:
                return
            payload = self._buffer[_HEADER.size : end]
            del self._buffer[:end]
            if zlib.crc32(payload) != checksum:
                raise Garbled
            try:
                name, fields = marshal.loads(payload)
                message = self._classes[name](**fields)
            except (EOFError, KeyError, TypeError, ValueError):
                raise Garbled from None
            yield message


class Channel:
    """One end of a connection. Descriptors that came with messages queue up beside them."""

    def __init__(self, connection: socket.socket, expected: object) -> None:
        connection.setblocking(True)  # whatever socket.setdefaulttimeout says
        connection.set_inheritable(False)
        self.socket = connection
        self.descriptors: list[int] = []
        self._decoder = Decoder(expected)
        self._sending = threading.RLock()
        self._held = b""

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        frame = encode(message)
        with self._sending:
            frame, self._held = self._held + frame, b""
            sent = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
            if sent < len(frame):
                self.socket.sendall(frame[sent:])

    def send_with_the_next(self, message: object) -> None:
        """Hold a message until the next ``send``, since each write wakes the reader."""
        with self._sending:
            self._held += encode(message)

    def receive(self) -> Iterator[Any]:
        """The messages that one read completes. Raises EOFError once the other end is closed."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, _MAX_DESCRIPTORS)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self.descriptors += descriptors
        return self._decoder.feed(data)

    def __iter__(self) -> Iterator[Any]:
        """Every message, until the other end is closed."""
        try:
            while True:
                yield from self.receive()
        except EOFError:
            return

    def close(self) -> None:
        self.socket.close()
