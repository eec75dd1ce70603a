"""The pytest process: the order in which prefork fixtures are built.

Each is built in a fork of the last one's layer: a stack, with the longest-lived at the bottom. So
a fixture that crashes takes no other with it, and each is built once and torn down once.
"""

from collections.abc import Sequence

from .._model.job import Fixture, Job

# Each fixture, a job that needs it, and the index of the last job forked from its layer.
Stack = tuple[tuple[Fixture, Job, int], ...]


def plan_stacks(jobs: Sequence[Job]) -> dict[int, Stack]:
    """For jobs of one origin: the fixtures that each is forked with, by its index."""
    last_use = {fixture: job.index for job in jobs for fixture in job.prefork}
    in_file: dict[str, dict[Fixture, Job]] = {}
    for job in jobs:
        for fixture in job.prefork:
            in_file.setdefault(job.file, {}).setdefault(fixture, job)
    stacks: dict[int, dict[Fixture, Job]] = {}
    stack: dict[Fixture, Job] = {}
    for job in jobs:
        own = {fixture.home: fixture for fixture in job.prefork}
        for depth, fixture in enumerate(stack):
            is_over = fixture.rank and last_use[fixture] < job.index
            if (
                is_over
                or own.get(fixture.home, fixture) != fixture
                or not fixture.is_in_scope_of(job.nodeid)
            ):
                stack = dict([*stack.items()][:depth])
                break
        new = {fixture: job for fixture in job.prefork if fixture not in stack}
        # One that outlasts them goes below them, even if it is not needed yet.
        highest = max((fixture.rank for fixture in new), default=0)
        for fixture, user in in_file[job.file].items():
            lasts = (
                fixture.rank < highest and fixture.rank % 2 == 0 and last_use[fixture] > job.index
            )
            lasts = lasts and fixture.is_in_scope_of(job.nodeid)
            if lasts and all(fixture.home != other.home for other in (*stack, *new)):
                new[fixture] = user
        stack |= dict(sorted(new.items(), key=lambda pair: pair[0].rank))
        needed = 1 + max([*stack].index(fixture) for fixture in job.prefork)
        stacks[job.index] = dict([*stack.items()][:needed])
    until = {
        tuple(own)[: depth + 1]: index for index, own in stacks.items() for depth in range(len(own))
    }
    return {
        index: tuple((f, own[f], until[tuple(own)[: depth + 1]]) for depth, f in enumerate(own))
        for index, own in stacks.items()
    }
