"""The pytest process: what each process of a job was doing when."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .._model import events
from .._model.attempt import Course
from .._model.job import Goal


class Span(NamedTuple):
    """A stretch of time, by the monotonic clock."""

    name: str
    start: float
    end: float


def title(course: Course) -> str:
    """Return the name of a job's whole span. Only a test is named by its id alone."""
    job = course.job
    if job.goal is Goal.TEST:
        return f"exit after {job.nodeid}" if course.is_an_exit else job.nodeid
    file = job.nodeid.partition("::")[0]
    if course.is_an_exit:
        return f"exit of a process kept for {file}"
    if job.builds:
        return f"prefork fixture {job.builds}"
    if job.settings.lasts:
        return job.nodeid  # such as "the collection"
    return f"collecting {file}" if job.goal is Goal.LISTING else f"layer for {file}"


def stages(course: Course, process: int) -> Iterator[Span]:
    """Yield the stages of one process, such as import and call, in order and without overlap."""
    marks: list[tuple[str, float]] = [*course.marks]
    for index, event in course.log:
        if index != process:
            continue
        match event:
            case events.Phase(name, at):
                marks.append((name, at))
            case events.Finished(at):
                marks.append(("exit" if course.exits else "", at))
            case events.Exited(at=at):
                marks.append(("", at))
    clock = course.marks[0][1]
    for (stage, _), (_, until) in pairwise([*marks, ("", course.ended)]):
        start, clock = clock, min(max(clock, until), course.ended)
        if stage and clock > start:
            yield Span(stage, start, clock)
