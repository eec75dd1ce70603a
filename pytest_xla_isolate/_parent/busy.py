"""The pytest process: whether an attempt failed only because the last owner still had the chip."""

import signal

from .. import _events
from .._report import known_errors
from .._report.attempt import Attempt
from .._report.causes import Broken, Died, Failed

_LAST_WORDS = 8000  # an abort prints its native stack after its message


def was_busy(attempt: Attempt) -> bool:
    """Whether the runtime said so, and nothing else went wrong that a retry could hide."""
    said = []
    for index, cause in attempt.verdict.causes:
        match cause:
            case Failed(knock_on=True):
                continue
            case Failed(report, raised=_events.Raised() as raised) if report.when != "teardown":
                said.append(raised.message if known_errors.is_from_a_runtime(raised) else "")
            case Broken("start", reason):
                said.append(reason)
            case Died("start" | "setup" | "call", code) if code > 0 or code == -signal.SIGABRT:
                said.append(attempt.evidence[index].stderr[-_LAST_WORDS:])
            case _:
                return False
    return bool(said) and all(map(known_errors.is_busy, said))
