"""A CPU rank's process: makes a Python function a target of XLA's custom calls.

torch_xla can trace a custom call, but registers targets only with a GPU's plugin. XLA's own
registry is in the wheel, so we call that through ctypes, and nobody needs a compiler. Release 2.9
does not export it, but keeps its local symbol table. This relies on C++ layouts that nothing
promises, so it is tried only on the releases that we have tested.
"""

import ctypes
import functools
import mmap
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import Unsupported

_ANCHOR = b"PyInit__XLAC"  # exported, so it tells where the library was loaded
_REGISTRY = b"_ZN3xla24CustomCallTargetRegistry"
_GLOBAL = _REGISTRY + b"6GlobalEv"
_STD_STRING = b"St7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
_SYMTAB = 2
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_SYMBOL = struct.Struct("<I4xQ8x")  # name, value

API_VERSION = 3  # the target takes its outputs, its inputs, an opaque string and a status
_Pointer = ctypes.c_void_p
_Target = ctypes.CFUNCTYPE(None, _Pointer, _Pointer, _Pointer, ctypes.c_size_t, _Pointer)


class _Abi(NamedTuple):
    """One of libstdc++'s two layouts of ``std::string``."""

    register: bytes
    constructor: bytes  # from a C string
    size: int


_ABIS = (
    _Abi(
        _REGISTRY + b"8RegisterERKN" + _STD_STRING + b"EPvS8_",
        b"_ZN" + _STD_STRING + b"C1EPKcRKS3_",
        32,
    ),
    _Abi(_REGISTRY + b"8RegisterERKSsPvS2_", b"_ZNSsC1EPKcRKSaIcE", 8),
)


class Registry:
    """XLA's registry of targets, in one native library. Raises Unsupported."""

    def __init__(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path)
            offsets = symbols(path, [_ANCHOR, _GLOBAL, *(abi.register for abi in _ABIS)])
            [self._abi] = [abi for abi in _ABIS if abi.register in offsets]
            anchor = ctypes.cast(library[_ANCHOR.decode()], _Pointer).value or 0
            base = anchor - offsets[_ANCHOR]
            self._instance = ctypes.CFUNCTYPE(_Pointer)(base + offsets[_GLOBAL])
            self._construct = library[self._abi.constructor.decode()]
        except (OSError, LookupError, ValueError, AttributeError, struct.error):
            raise Unsupported("its library has no symbols for XLA's custom calls") from None
        self._add = ctypes.CFUNCTYPE(None, *[_Pointer] * 4)(base + offsets[self._abi.register])
        self._targets: dict[str, Any] = {}  # XLA holds only their addresses

    def add(self, name: str, function: Callable[[int, int], str | None]) -> None:
        """Register a target. It gets the outputs' and inputs' addresses, and returns any error."""
        if name not in self._targets:
            target = self._targets[name] = _Target(functools.partial(self._call, function))
            strings = [ctypes.create_string_buffer(self._abi.size) for _ in range(2)]
            for string, text in zip(strings, (name, "Host"), strict=True):
                self._make_string(ctypes.addressof(string), text)
            self._add(self._instance(), strings[0], target, strings[1])

    def _call(
        self, function: Callable[[int, int], str | None], outputs: int, inputs: int, *rest: Any
    ) -> None:
        if (error := function(outputs, inputs)) is not None:
            # The status is an optional string. XLA fails the graph, and all that reads its results.
            status = rest[-1]
            self._make_string(status, error)
            ctypes.c_bool.from_address(status + self._abi.size).value = True

    def _make_string(self, address: int, text: str) -> None:
        self._construct(_Pointer(address), text.encode(errors="replace"), b"an empty allocator")


def symbols(path: str, names: list[bytes]) -> dict[bytes, int]:
    """Return the offset of each of these symbols that a 64-bit ELF file has.

    They are found by searching: a parser takes seconds over torch_xla's half a million.
    """
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        first, count = struct.unpack_from("<Q12xH", data, 40)
        sections = list(_SECTION.iter_unpack(data[first : first + count * _SECTION.size]))
        [(_, table, length, link)] = [section for section in sections if section[0] == _SYMTAB]
        _, strings, size, _ = sections[link]
        found = {}
        for name in names:
            if (start := data.find(b"\0" + name + b"\0", strings, strings + size)) < 0:
                continue
            key, at = struct.pack("<I", start + 1 - strings), table - 1
            while (at := data.find(key, at + 1, table + length)) >= 0:
                if (at - table) % _SYMBOL.size == 0:
                    found[name] = _SYMBOL.unpack_from(data, at)[1]
                    break
        return found
