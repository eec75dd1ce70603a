"""The pytest process: the order in which prefork fixtures are built.

Each is built in a fork of the last one's layer: a stack, with the longest-lived at the bottom. So
a fixture that crashes takes no other with it, and each is built once and torn down once.
"""

from collections.abc import Sequence

from .._model.job import Fixture, Job

# Each with a job that needs it, and the index of the last that is forked from its layer.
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
        own = {each.home: each for each in job.prefork}
        for depth, each in enumerate(stack):
            is_over = each.rank and last_use[each] < job.index
            if is_over or own.get(each.home, each) != each or not each.is_in_scope_of(job.nodeid):
                stack = dict([*stack.items()][:depth])
                break
        new = {each: job for each in job.prefork if each not in stack}
        # One that outlasts them goes below them, even if it is not needed yet.
        highest = max((each.rank for each in new), default=0)
        for each, user in in_file[job.file].items():
            lasts = each.rank < highest and each.rank % 2 == 0 and last_use[each] > job.index
            lasts = lasts and each.is_in_scope_of(job.nodeid)
            if lasts and all(each.home != other.home for other in (*stack, *new)):
                new[each] = user
        stack |= dict(sorted(new.items(), key=lambda pair: pair[0].rank))
        needed = 1 + max([*stack].index(each) for each in job.prefork)
        stacks[job.index] = dict([*stack.items()][:needed])
    until = {
        tuple(own)[: depth + 1]: index for index, own in stacks.items() for depth in range(len(own))
    }
    return {
        index: tuple((f, own[f], until[tuple(own)[: depth + 1]]) for depth, f in enumerate(own))
        for index, own in stacks.items()
    }
