"""Two processes save their shards of one array with Orbax, and read the whole of it back."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytest_xla_isolate import xla_spawn


@xla_spawn(2, framework="jax", devices=2)
def test_a_sharded_array_survives_a_checkpoint(tmp_path):
    whole = np.arange(16, dtype=np.float32).reshape(4, 4)
    mesh = Mesh(np.array(jax.devices()), ("x",))
    rows = NamedSharding(mesh, PartitionSpec("x", None))
    columns = NamedSharding(mesh, PartitionSpec(None, "x"))
    weights = jax.make_array_from_callback(whole.shape, rows, whole.__getitem__)
    assert not weights.is_fully_addressable

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"weights": weights})  # all ranks share tmp_path
        checkpointer.wait_until_finished()
        wanted = {"weights": jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=columns)}
        restored = checkpointer.restore(tmp_path / "step", wanted)["weights"]

    assert restored.sharding == columns
    np.testing.assert_array_equal(multihost_utils.process_allgather(restored, tiled=True), whole)
