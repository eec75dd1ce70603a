"""The pytest process: the text of a failure.

What happened and where; its likely cause; the stacks; the other ranks' fates; the output. The
whole is bounded, whatever the test printed and however many processes it had.
"""

from .attempt import Attempt, Section
from .diagnosis import hints, peaks, remarks
from .entries import explain, fold, worker_crashes
from .excerpts import cut, excerpt, indent

_MAX_LINES, _MAX_FOR_CAUSES = 200, 140


def has_more_to_say(attempt: Attempt) -> bool:
    """Whether pytest's own report of an ordinary failure would leave out its cause."""
    return bool(
        attempt.verdict.causes and (worker_crashes(attempt) or hints(attempt) or peaks(attempt))
    )


def render(attempt: Attempt, output: list[Section]) -> str:
    entries = worker_crashes(attempt) + [explain(alike, attempt) for alike in fold(attempt)]
    first, *others = entries
    blocks = ["\n".join([first.heading, *peaks(attempt), *hints(attempt)]), *first.details]
    blocks += [block for entry in others for block in (entry.heading, *entry.details)]
    causes = "\n\n".join(filter(None, blocks))
    written = "\n\n".join(f"{title}:\n{indent(excerpt(text))}" for title, text in output)
    notes = "\n".join(remarks(attempt))
    if not attempt.full_trace:
        causes = cut(causes, _MAX_FOR_CAUSES)
        written = cut(written, _MAX_LINES - (causes + notes).count("\n") - 10)
    text = "\n\n".join(filter(None, [causes, notes, written]))
    if attempt.kept and "left out" in text:
        text += f"\n\nThe whole output and all stacks are in {attempt.kept}"
    return text
