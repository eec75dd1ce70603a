"""JAX tests get a process, the lock and the skip checks too. They need no torch."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytest_xla_isolate import xla_isolated


@xla_isolated
def test_gradient():
    assert jax.grad(lambda x: x**2)(3.0) == 6.0


@xla_isolated(devices=4)
def test_a_sum_over_four_devices():
    sharding = NamedSharding(Mesh(jax.devices()[:4], ["data"]), PartitionSpec("data"))
    values = jax.device_put(jnp.arange(8), sharding)
    assert len(values.addressable_shards) == 4
    assert values.sum() == 28
