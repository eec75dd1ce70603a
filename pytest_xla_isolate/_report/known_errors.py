"""The pytest process: errors whose text says more than it seems to."""

from .._events import Raised

# What a rank's runtime raises when another rank has failed first.
_KNOCK_ONS = (
    "RankLeft",
    "Connection closed by peer",
    "Connection reset by peer",
    "Lost connection to the SliceBuilder",
    "SLICE_FAILURE_",
)


def is_knock_on(raised: Raised) -> bool:
    text = f"{raised.classes[0][1]}: {raised.message}"
    from_runtime = ("builtins", "RuntimeError") in raised.classes
    return from_runtime and any(fragment in text for fragment in _KNOCK_ONS)
