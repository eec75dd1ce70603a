"""The pytest process: how many processes a test gets, and each one's rank and variables."""

import os
import socket
from typing import NamedTuple

from .._settings import Settings

CPU_DEVICES = 4


class Place(NamedTuple):
    ranks: tuple[int, ...]
    variables: dict[str, str | None]


def backend() -> str:
    return "TPU" if os.environ.get("PJRT_DEVICE") == "TPU" else "CPU"


def places(settings: Settings) -> list[Place]:
    if not settings.spawn:
        return [Place((0,), {"CPU_NUM_DEVICES": str(settings.devices)} if settings.devices else {})]
    size = settings.nprocs or CPU_DEVICES
    shared = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "CPU_NUM_DEVICES": "1",
    }
    return [Place((n,), {**shared, "RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(size)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
