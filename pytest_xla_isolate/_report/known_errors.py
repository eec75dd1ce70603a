"""The pytest process: errors whose text says more than it seems to."""

import re

from .._events import Raised

# What a rank's runtime raises when another rank has failed first.
_KNOCK_ONS = (
    "RankLeft",
    "Connection closed by peer",
    "Connection reset by peer",
    "Lost connection to the SliceBuilder",
    "SLICE_FAILURE_",
)


_BUSY = re.compile(
    r"The TPU is already in use|libtpu multi-process lockfile"
    r"|/dev/(vfio/|accel).*(Device or resource busy|Operation not permitted)"
    r"|(Device or resource busy|Operation not permitted).*/dev/(vfio/|accel)"
)


def is_from_a_runtime(raised: Raised) -> bool:
    return ("builtins", "RuntimeError") in raised.classes


def is_knock_on(raised: Raised) -> bool:
    text = f"{raised.classes[0][1]}: {raised.message}"
    return is_from_a_runtime(raised) and any(fragment in text for fragment in _KNOCK_ONS)


def is_busy(text: str) -> bool:
    return bool(_BUSY.search(text))
