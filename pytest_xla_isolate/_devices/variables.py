"""The pytest process: the variables that confine a process to its chips.

Pure functions. They follow torch_xla's ``configure_topology``, and what JAX and TorchTPU set for
the same purpose. No TPU has confirmed them.
"""

from collections.abc import Mapping, Sequence

from .hosts import Chip, Host
from .topology import CHIP_BOUNDS, PROCESS_BOUNDS, Plan

Variables = dict[str, str | None]
# torch_xla only fills these in where they are unset, so an inherited value would win.
_DERIVED = (
    "TPU_VISIBLE_CHIPS",
    "TPU_VISIBLE_DEVICES",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
)
# Without the metadata server, torch_xla reads the host's description from either name.
_OTHER_NAME = {
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
}


def as_a_single_host(host: Host) -> Variables:
    """For one host of a pod. Otherwise its runtime waits for the others."""
    name = host.name.replace("v5e", "v5litepod").replace("v7", "tpu7x")
    return {
        **dict.fromkeys(set(_DERIVED) - {"TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"}),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": name,
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": {1: "1,1,1", 8: "2,4,1"}.get(host.chips, "2,2,1"),
    }


def for_processes(
    host: Host,
    plan: Plan,
    chips: Sequence[Chip],
    ports: Sequence[int],
    inherited: Mapping[str, str],
) -> list[Variables]:
    """Each process's changes to the environment. Takes a free port per process, and one more."""
    if not host.is_exclusive or (not plan.spawn and len(chips) == host.chips):
        tpu: list[Variables] = [{} for _ in plan.ranks]
    elif plan.spawn and plan.local_size == host.devices and not host.partial:
        tpu = [_left_to_torch_xla(inherited) for _ in plan.ranks]
    elif plan.spawn:
        tpu = [_confined([chip], task, ports[: len(chips)]) for task, chip in enumerate(chips)]
    else:
        tpu = [_confined(chips, 0, ports[:1])]
    if plan.spawn:
        return [
            own | _of_rank(plan, ranks, ports[-1])
            for own, ranks in zip(tpu, plan.ranks, strict=True)
        ]
    return tpu


def _left_to_torch_xla(inherited: Mapping[str, str]) -> Variables:
    kept = {
        other: inherited[name]
        for name, other in _OTHER_NAME.items()
        if name in inherited and other not in inherited
    }
    return {**dict.fromkeys(_DERIVED), **kept}


def _confined(chips: Sequence[Chip], task: int, ports: Sequence[int]) -> Variables:
    """For process ``task`` of as many as there are ``ports``."""
    visible = ",".join(str(chip.visible_as) for chip in chips)
    return {
        "TPU_VISIBLE_CHIPS": visible,
        "TPU_VISIBLE_DEVICES": visible,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": CHIP_BOUNDS[len(chips)],
        "TPU_PROCESS_BOUNDS": PROCESS_BOUNDS[len(ports)],
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in ports),
        "TPU_PROCESS_PORT": str(ports[task]),
        "CLOUD_TPU_TASK_ID": str(task),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _of_rank(plan: Plan, ranks: tuple[int, ...], port: int) -> Variables:
    return {
        "RANK": str(ranks[0]),
        "LOCAL_RANK": str(ranks[0] % plan.local_size),
        "WORLD_SIZE": str(plan.size),
        "LOCAL_WORLD_SIZE": str(plan.local_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
