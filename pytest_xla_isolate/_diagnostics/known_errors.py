"""Any process: errors whose text says more than it seems to.

A hint is offered as likely, with its evidence, and never changes a verdict. The fragments come
from the runtimes' sources and from public bug reports.
"""

import re
from collections.abc import Iterable

from .. import _frameworks
from .._frameworks.base import KnownError
from .._model.events import Classes

_NODE, _REFUSED = r"/dev/(vfio/|accel)", "(Device or resource busy|Operation not permitted)"
_UNPARSED_FLAGS = "UnparsedFlagAccessError"
BUSY = KnownError(
    rf"{_NODE}.*{_REFUSED}|{_REFUSED}.*{_NODE}"
    "|The TPU is already in use|libtpu multi-process lockfile",
    "another process has the chip",
    "Stop it, or run it under this plugin with the same --xla-lock-dir.",
)
_LOST_A_PEER = KnownError(
    "Lost connection to the SliceBuilder|SLICE_FAILURE_",
    "another rank or host failed first",
    "Look for the first error of the other ranks.",
)
KNOWN = (
    BUSY,
    *(known for framework in _frameworks.ALL for known in framework.known_errors),
    KnownError(
        "Ran out of memory in memory space hbm|Exceeded hbm capacity",
        "the compiled program cannot fit in device memory",
        "Use a smaller batch or model, or shard it. A retry will not help.",
    ),
    KnownError(
        "Ran out of memory in memory space vmem|Exceeded vmem capacity",
        "a kernel's blocks are too large",
        "Use smaller block sizes.",
    ),
    KnownError(
        r"Error allocating device buffer|Attempting to allocate",
        "device memory ran out while the program ran",
        "Drop tensors that are no longer needed, or use a smaller batch.",
    ),
    KnownError(
        "Unknown flags? in XLA_FLAGS",
        "XLA_FLAGS has a flag that this runtime does not know",
        "Remove it. A TPU's own flags belong in LIBTPU_INIT_ARGS.",
    ),
    KnownError(
        "may be stuck|Termination timeout for",
        "ranks never met in a collective",
        "Have every rank call it, and run the ranks with @xla_spawn.",
    ),
    KnownError(
        # With Kaggle's `local` for the addresses, a healthy runtime logs that it found no port.
        'slice_builder_worker_addresses|Could not find SliceBuilder port(?!.*"local")'
        "|Mesh build failed",
        "the topology variables disagree",
        "Unset any inherited TPU_PROCESS_ADDRESSES, TPU_PROCESS_BOUNDS or TPU_VISIBLE_CHIPS.",
    ),
    KnownError(
        "Failed to establish SliceBuilder grpc channel|Failed to get global TPU topology",
        "a rank or a host never started",
        "Run the same command on every host of the slice.",
    ),
    _LOST_A_PEER,
    KnownError(
        "different launch id",
        "the ranks ran different programs",
        "Look for a branch on the rank around a sync or a collective.",
    ),
    KnownError(
        "Core halted unexpectedly(?!.*different launch id)",
        "a TPU core stopped",
        "Look for an access out of bounds in a custom kernel.",
    ),
    KnownError(
        r"GOMP_parallel|\[libgomp",
        "OpenMP was used before a fork: torch starts it for any CPU tensor above 2^15 elements",
        'Start workers with "spawn", or call torch.set_num_threads(1) first.'
        " No fork? Suspect the kernel.",
    ),
    KnownError(
        _UNPARSED_FLAGS,
        "absl's flags were never parsed, which absltest.main() does and pytest does not",
        "Give the file `args = []`, or its flags, in a [[rule]] of --xla-rules, and run with"
        " --xla-isolate=shared or imports.",
    ),
    KnownError(
        "Check failed:",
        "an internal assertion of the runtime failed",
        "The cause follows those words.",
    ),
    KnownError(
        "BrokenProcessPool|pickle data was truncated",
        "a worker died, and this error only follows from that",
        "Look for the worker's signal, or for a kill for memory. @xla_spawn reports each rank's.",
    ),
)

# What a rank's runtime raises when another rank has failed first.
_ABORTS = "|".join(
    [_LOST_A_PEER.fragment, *(f for framework in _frameworks.ALL for f in framework.lost_a_peer)]
)
_SECONDARY = re.compile(f"RankLeft|Connection (closed|reset) by peer|{_ABORTS}")
_LAST_WORDS = 16_000  # an abort prints its native stack after its message
_MAX_HINTS, _EVIDENCE_WIDTH = 2, 160


def is_from_a_runtime(classes: Classes) -> bool:
    """Whether a runtime could have raised this. A failed assertion may only quote its error."""
    return ("builtins", "RuntimeError") in classes or classes[0][1] == "UnpicklingError"


def may_be_known(classes: Classes) -> bool:
    return is_from_a_runtime(classes) or classes[0][1] == _UNPARSED_FLAGS


def describe(classes: Classes, message: str) -> str:
    return f"{classes[0][1]}: {message}"


def is_secondary(classes: Classes, message: str) -> bool:
    is_a_status = classes[0][1] == "ValueError" and bool(re.match(r"[A-Z_]+: ", message))  # XLA's
    return (is_from_a_runtime(classes) or is_a_status) and bool(
        _SECONDARY.search(describe(classes, message))
    )


def aborts_for_a_peer(stderr: str) -> bool:
    """Whether a process that died was ended by its runtime, because another rank had failed."""
    return bool(re.search(_ABORTS, stderr[-_LAST_WORDS:]))


def is_busy(text: str) -> bool:
    return any(re.search(BUSY.fragment, line) for line in _lines([text]))


def _lines(texts: Iterable[str]) -> list[str]:
    return [line[:2000] for text in texts for line in text[:200_000].splitlines()]


def hints(texts: Iterable[str]) -> list[str]:
    lines, found = _lines(texts), []
    for known in KNOWN:
        if match := next(filter(None, (re.search(known.fragment, line) for line in lines)), None):
            start = (
                max(match.end() - _EVIDENCE_WIDTH // 2, 0)
                if len(match.string) > _EVIDENCE_WIDTH
                else 0
            )
            evidence = match.string[min(start, match.start()) :][:_EVIDENCE_WIDTH].strip()
            found.append(
                f"Likely cause: {known.meaning}.\n  Evidence: {evidence}\n  {known.remedy}"
            )
    return found[:_MAX_HINTS]
