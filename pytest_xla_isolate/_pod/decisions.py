"""Host 0's pytest process: its answer in each round. Pure functions of what the hosts said."""

import itertools
import re
from collections import Counter
from collections.abc import Callable

from .line import Message

Name = Callable[[int], str]
_IN_FULL = 2  # of the hosts that failed differently
_NAMED = 16


def compare_selections(said: list[Message], name: Name) -> Message:
    ours = said[0]["tests"]
    for host, other in enumerate(said):
        if other["slice"] != said[0]["slice"]:
            return {
                "broken": f"{name(host)} is {other['slice']}, but {name(0)} is {said[0]['slice']}"
            }
        theirs = other["tests"]
        if theirs == ours:
            continue
        lines = [
            f"  only on {name(where)}: {test}"
            for where, has, lacks in ((0, ours, set(theirs)), (host, theirs, set(ours)))
            for test in [test for test in has if test not in lacks][:10]
        ]
        if not lines:
            first, second = next(
                pair for pair in itertools.zip_longest(ours, theirs) if pair[0] != pair[1]
            )
            lines = [f"  the order differs: {name(0)} has {first} where {name(host)} has {second}"]
        return {"broken": "\n".join(["the hosts selected different xla_spawn tests:", *lines])}
    return {"agreed": True}


def next_step(said: list[Message], alarms: list[int], name: Name) -> Message:
    """Each host is either ready to start the test, or has its result."""
    for host, other in enumerate(said):
        if other["test"] != said[0]["test"]:
            return {
                "broken": f"{name(host)} is at {other['test']}, but {name(0)} at {said[0]['test']}"
            }
    if all("ready" in each for each in said):
        return {"go": said[0]["ready"]}
    if any("ready" in each for each in said):
        return {"called_off": True}
    return _combine(said, alarms, name)


def _combine(results: list[Message], alarms: list[int], name: Name) -> Message:
    """Outcomes: passed, skipped, xfailed, failed, knock-on, and stopped (by another host)."""
    hosts: dict[str, list[int]] = {}
    for host in dict.fromkeys([*alarms, *range(len(results))]):
        hosts.setdefault(results[host]["outcome"], []).append(host)
    if hosts.keys() in ({"passed"}, {"skipped"}):
        return {"outcome": results[0]["outcome"], "text": results[0]["text"]}
    if "xfailed" in hosts and not hosts.keys() & {"failed", "skipped"}:
        return {"outcome": "xfailed", "text": results[hosts["xfailed"][0]]["text"]}

    failed = hosts.get("failed", [])
    # Hosts that hang together are waiting for the odd one out.
    alike = Counter(_likeness(results[host]) for host in failed)
    failed.sort(key=lambda host: alike[_likeness(results[host])] if results[host]["hung"] else 0)
    texts = {host: results[host]["text"] for host in failed}
    texts |= {
        h: f"skipped, while other hosts did not: {results[h]['text']}"
        for h in hosts.get("skipped", [])
    }
    texts |= {host: results[host]["text"] for host in hosts.get("knock-on", [])}
    blocks: list[str] = []
    shown: set[str] = set()
    for host, text in list(texts.items())[:_NAMED]:
        in_full = (
            len(shown) < _IN_FULL
            and (not blocks or host in failed)
            and _likeness(results[host]) not in shown
        )
        blocks.append(f"{name(host)}: {text if in_full else text.partition(chr(10))[0]}")
        shown.add(_likeness(results[host]))
    for outcome in ("passed", "stopped"):
        if who := hosts.get(outcome):
            blocks.append(f"{outcome.capitalize()}: host {', '.join(map(str, sorted(who)))}.")
    return {
        "outcome": "failed",
        "text": "\n\n".join(blocks),
        "hung": any(results[host]["hung"] for host in failed),
    }


def _likeness(result: Message) -> str:
    """A report's beginning, without what must differ between hosts."""
    return re.sub(r"(ranks?|pid) [\d, -]+", "", "\n".join(result["text"].splitlines()[:8]))
