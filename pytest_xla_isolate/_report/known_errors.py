"""The pytest process: errors whose text says more than it seems to."""

# What a rank is told when another has failed first.
_KNOCK_ONS = (
    "RankLeft",
    "Connection closed by peer",
    "Connection reset by peer",
    "BrokenBarrierError",
    "Lost connection to the SliceBuilder",
    "SLICE_FAILURE_",
)


def is_knock_on(class_name: str, message: str) -> bool:
    return any(fragment in f"{class_name}: {message}" for fragment in _KNOCK_ONS)
