"""The pytest process: what a test's processes printed, by rank, and cut to what can be read."""

import re

from .._model.attempt import Attempt
from .._model.events import Section, When
from .headlines import name_processes

_FIRST_LINES, _LAST_LINES = 5, 35
LINE_WIDTH = 400
_NOISE = re.compile(r"coredump_hook|Coroner|leaked semaphore|symbolize\.\S+/r/")
_VICTIM = re.compile(r"\*\*\* SIGTERM .*received by PID")
_FRAME = re.compile(r"(PC:)? +@ +(0x|\.\.\.)")


def reported_sections(attempt: Attempt, process: int, when: When) -> list[Section]:
    """Return the output that a process has reported up to the end of a phase."""
    sections: tuple[Section, ...] = ()
    for report in attempt.reports(process):
        if report.subtest is None:
            sections = report.sections
            if report.when == when:
                break
    return list(sections)


def by_phase(attempt: Attempt, when: When) -> list[Section]:
    """The sections of pytest's report of a phase."""
    return _by_rank(attempt, [_sections(attempt, index, when) for index in attempt.processes])


def by_stream(attempt: Attempt) -> list[Section]:
    """All the output, with the phases joined."""
    return _by_rank(attempt, [_streams(attempt, index) for index in attempt.processes])


def _sections(attempt: Attempt, process: int, when: When) -> list[Section]:
    """Return a process's sections for a phase. Teardown's include what came after its report."""
    left = attempt.evidence[process]
    rest = {"stdout": left.stdout, "stderr": left.stderr} if when == "teardown" else {}
    late = [(f"Captured {name} teardown", text) for name, text in rest.items() if text]
    return reported_sections(attempt, process, when) + late


def _streams(attempt: Attempt, process: int) -> list[Section]:
    streams: dict[str, str] = {}
    for title, text in _sections(attempt, process, "teardown"):
        stream = title.rpartition(" ")[0] or title
        streams[stream] = streams.get(stream, "") + text.removesuffix("\n") + "\n"
    return list(streams.items())


def _by_rank(attempt: Attempt, sections: list[list[Section]]) -> list[Section]:
    """Label each process's sections, the first cause's first. Equal ones are given once."""
    if len(sections) == 1:
        return sections[0]
    failed = [failure.participant for failure in attempt.outcome.failures]
    writers: dict[Section, list[int]] = {}
    for index in dict.fromkeys([*failed, *attempt.processes]):
        for section in sections[index]:
            writers.setdefault(section, []).append(index)
    return [
        (f"{title} ({name_processes(attempt, who)})", text)
        for (title, text), who in writers.items()
    ]


def without_noise(text: str) -> str:
    """libtpu's output, without its crash reporter's chatter or the stack of a stopped victim."""
    kept, folded, in_victim = [], 0, False
    for line in text.split("\n"):
        if _VICTIM.search(line):
            in_victim = True
            kept.append(
                "(libtpu's stack for SIGTERM: this process was stopped, and is not the cause)"
            )
        elif _NOISE.search(line) or (in_victim and _FRAME.match(line)):
            folded += not in_victim
        else:
            in_victim = False
            kept.append(line)
    return "\n".join(kept) + (
        f"\n({folded} lines of crash-reporter noise left out)" if folded else ""
    )


def excerpt(text: str) -> str:
    """Keep the first and last lines of the output. A crash's message is among the last."""
    head = text.rstrip("\n").split("\n", _FIRST_LINES)
    tail = head.pop().rsplit("\n", 10 * _LAST_LINES) if len(head) > _FIRST_LINES else []
    half = LINE_WIDTH // 2
    lines = [
        line if len(line) <= LINE_WIDTH else f"{line[:half]} ... left out ... {line[-half:]}"
        for line in head + tail
    ]
    lines = without_noise("\n".join(lines)).split("\n")
    if len(lines) > _FIRST_LINES + _LAST_LINES + 1:
        lines[_FIRST_LINES:-_LAST_LINES] = ["... lines left out ..."]
    return "\n".join(lines)


def cut(text: str, most: int) -> str:
    lines = [line[: 4 * LINE_WIDTH] for line in text.split("\n")]
    if len(lines) > most:
        lines[most:] = [f"... {len(lines) - most} lines left out; --full-trace shows them"]
    return "\n".join(lines)


def indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.split("\n"))
