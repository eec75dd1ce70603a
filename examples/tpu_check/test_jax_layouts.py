"""Tries every layout of JAX ranks that the plugin allows on this host. No TPU has confirmed one.

pytest examples/tpu_check/test_jax_layouts.py --xla-require=TPU
"""

import os
from pathlib import Path

import pytest

from pytest_xla_isolate import host, xla_spawn

jax = pytest.importorskip("jax")

PER_CHIP = host().devices // max(host().chips, 1)
LAYOUTS = [
    pytest.param(
        chips,
        id=f"{processes}x{chips * PER_CHIP}",
        marks=xla_spawn(processes, framework="jax", devices=chips * PER_CHIP, timeout=120),
    )
    for processes in (1, 2, 4, 8)
    for chips in (1, 2, 4, 8)
    if processes * chips <= host().chips
]


@pytest.mark.parametrize("chips", LAYOUTS)
def test_jax_ranks(chips, xla_rank, xla_world_size):
    """Use another layout of JAX ranks, or @xla_isolated for one process with every device."""
    from jax.experimental.multihost_utils import process_allgather

    assert jax.local_device_count() == chips * PER_CHIP
    assert process_allgather(jax.numpy.array(xla_rank)).sum() == sum(range(xla_world_size))
    if host().kind == "TPU" and chips < host().chips:
        shown = os.environ["TPU_VISIBLE_CHIPS"].split(",")
        own = {n for chip in host().usable if str(chip.visible_as) in shown for n in chip.nodes}
        links = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
        assert links & {node for chip in host().usable for node in chip.nodes} == own
