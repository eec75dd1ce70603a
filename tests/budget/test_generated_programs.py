"""For generated programs, our counts equal the runtime's own metrics."""

import pytest

PROGRAMS = """
    import random
    import torch_xla.debug.metrics as met
    import torch_xla.distributed.spmd as xs
    from torch._dynamo.utils import counters

    def metrics():
        xm.wait_device_ops()
        def total(*names): return sum((met.metric_data(name) or [0])[0] for name in names)
        return (
            total("CompileTime", "EagerOpCompileTime"),
            total("ExecuteTime", "EagerOpExecuteTime", "ExecuteReplicatedTime"),
            total("TransferFromDeviceTime"),
        )

    def lazy(x): return x.cos() + 2
    def read(x): return x.cpu().to("xla")
    def scalar(x): return x * x.sum().item()
    def fallback(x): x.nonzero(); return x
    def sync(x): torch_xla.sync(); return x
    def text(x): xm.wait_device_ops(); torch_xla._XLAC._get_xla_tensors_hlo([x.sin()]); return x
    def reduce(x): return xm.all_reduce("sum", x)
    def shard(x):
        x = torch.ones(x.shape).to("xla")
        xs.mark_sharding(x, xs.Mesh([0, 1], (2,), ("d",)), ("d", None))
        return read(x) + x
    compiled = torch.compile(lambda x: x.sin() * 3, backend="openxla", dynamic=False)

    def check(seed, *extra):
        draw = random.Random(seed)
        steps = [lazy, read, scalar, fallback, sync, text, *extra] * 3
        draw.shuffle(steps)
        while program := [steps.pop() for _ in range(min(len(steps), draw.randint(2, 5)))]:
            before, traced = metrics(), counters["stats"]["unique_graphs"]
            with xla_budget() as spent:
                x = torch.ones(draw.choice([2, 4]), 3).to("xla")
                for step in program: x = step(x)
                torch_xla.sync()
            theirs = [now - then for now, then in zip(metrics(), before)]
            assert [spent.compiles, spent.graphs, spent.transfers] == theirs, program
            if not xr.is_spmd():  # where torch_xla traces too
                assert spent.traces == counters["stats"]["unique_graphs"] - traced, program
            draw.choice([met.clear_all, met.clear_counters, met.clear_metrics, list])()

    both = pytest.mark.parametrize("extra", [[], [compiled]], ids=["lazy", "compiled"])

    @both
    @xla_isolated
    def test_one_device(extra): check(1, *extra)

    @both
    @xla_isolated(devices=2)
    def test_spmd(extra):
        xr.use_spmd()
        check(2, shard, *extra)

    @both
    @xla_spawn(2)
    def test_ranks(extra): check(3, reduce, *extra)
"""


@pytest.mark.xla
def test_counts_are_the_runtimes(suite):
    suite.write(PROGRAMS, xla=True)
    hosts, kinds = ("one_device", "spmd", "ranks"), ("lazy", "compiled")
    suite.run().expect(**{f"test_{host}[{kind}]": "passed" for host in hosts for kind in kinds})
