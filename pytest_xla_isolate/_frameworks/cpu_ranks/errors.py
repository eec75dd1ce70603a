"""Any process: how a collective fails."""


class CollectiveError(RuntimeError):
    """The ranks disagree on a collective, or it was given something that it cannot take."""


class RankLeft(CollectiveError):
    """A rank that this collective needs has finished or died. Often the echo of another failure."""
