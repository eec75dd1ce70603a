"""The pytest process: output and reports, cut down to what a reader can take in."""

import re

_FIRST_LINES, _LAST_LINES = 5, 35
LINE_WIDTH = 400
_NOISE = re.compile(r"coredump_hook|Coroner|leaked semaphore|symbolize\.\S+/r/")
_VICTIM = re.compile(r"\*\*\* SIGTERM .*received by PID")
_FRAME = re.compile(r"(PC:)? +@ +(0x|\.\.\.)")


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
    """The first lines and the last, where a crash's last words are."""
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
