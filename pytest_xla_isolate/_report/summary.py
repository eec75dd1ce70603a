"""The pytest process, or xdist's controller: our part of the terminal summary."""

from collections import Counter
from collections.abc import Iterator

from .tally import Tally

_LISTED = 10  # without -v


def lines(tally: Tally, verbose: bool) -> Iterator[tuple[str, bool]]:
    """Each with whether it is to stand out."""
    if tally.hosts:
        yield f"xla-isolate: {tally.describe_ran()} on {' and '.join(tally.hosts)}", False
    for heading, entries in _lists(tally):
        yield f"xla-isolate: {heading}", True
        shown = entries if verbose else entries[:_LISTED]
        yield from ((f"  {entry}", False) for entry in shown)
        if more := len(entries) - len(shown):
            yield f"  ... and {more} more; -v lists them", False
    yield from ((f"xla-isolate: {note}", True) for note in tally.notes)


def _lists(tally: Tally) -> Iterator[tuple[str, list[str]]]:
    each = sorted(tally.remarkable.items())
    if skips := Counter(facts.skip for _, facts in each if facts.skip is not None):
        yield f"{skips.total()} skipped", [f"{n}: {reason}" for reason, n in skips.most_common()]
    lists = {
        "skipped at collection": [
            f"{name}: {facts.lost_module}" for name, facts in each if facts.lost_module is not None
        ],
        "never used the device (idle_ok=True allows that)": [
            name for name, facts in each if facts.idle
        ],
        "not proved to have run": [f"{name}: {facts.doubt}" for name, facts in each if facts.doubt],
    }
    for heading, entries in lists.items():
        if entries:
            yield f"{len(entries)} {heading}", entries
