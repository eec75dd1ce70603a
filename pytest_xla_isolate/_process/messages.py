"""Any process: what the pytest process and a template say to each other."""

from dataclasses import dataclass
from typing import TypeAlias

Changes: TypeAlias = dict[str, str | None]  # to the environment; None unsets


@dataclass(frozen=True)
class Start:
    """Comes with a socket for each member, then the descriptors that all of them get."""

    members: list[tuple[str, Changes]]  # a directory each, and what a command gets
    command: list[str] | None  # None: fork


@dataclass(frozen=True)
class Started:
    member: int
    pid: int
    parent: int


@dataclass(frozen=True)
class NotStarted:
    member: int
    reason: str


@dataclass(frozen=True)
class Reaped:
    member: int
    code: int
    peak: int  # resident bytes


@dataclass(frozen=True)
class Swept:
    """The group's last process is gone. These had to be killed."""

    leftovers: list[tuple[int, str]]


@dataclass(frozen=True)
class Ready:
    """A template that began as a new interpreter has collected its files."""

    hazard: str | None  # why it must not be forked after all


Reply: TypeAlias = Ready | Started | NotStarted | Reaped | Swept
