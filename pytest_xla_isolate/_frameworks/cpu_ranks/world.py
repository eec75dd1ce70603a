"""A rank's process: the ranks that it hosts, from test to test."""

from .link import Link


class World:
    """Made once per process. `directory` belongs to one world, and `ranks[i]` has device i."""

    def __init__(self, directory: str, ranks: tuple[int, ...], size: int, hosts: int = 1) -> None:
        self._hosts = hosts
        self._directory = directory
        self._links = {rank: Link(directory, rank, size) for rank in ranks}

    def attach(self) -> None:
        """Redirect torch_xla's collectives. Waits for nobody, and does not start the runtime."""
        from . import bindings

        bindings.install(list(self._links.values()), self._directory, self._hosts)

    def end_test(self) -> None:
        """Fail those who wait for this process in the current test, now or later."""
        for link in self._links.values():
            link.end_test()

    def leave(self, rank: int) -> None:
        """As `end_test`, for one rank whose sibling may still be running."""
        self._links[rank].leave()
