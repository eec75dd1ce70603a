"""xla_budget on the real torch_xla. An import is slow, so the cases share one run."""

import pytest

from tests.harness import Suite

pytestmark = [pytest.mark.xla, pytest.mark.xdist_group("budget")]

CASES = """
    import torch_xla.debug.metrics as met
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    def counts(spent): return spent.compiles, spent.graphs, spent.transfers, spent.fallbacks

    def step(rows=4, power=2):
        total = torch.ones(rows, 3).to("xla").sin().pow(power).sum()
        torch_xla.sync()
        return total

    def nest():
        step(7)
        with xla_budget() as outer:
            pending = torch.ones(2).to("xla").cos()
            torch_xla.sync()
            with xla_budget() as inner:
                step(7).item()
                torch.ones(3).to("xla").nonzero()
                met.clear_all()
                step(8)
            met.clear_counters()
            assert counts(outer) == (2, 3, 2, 1)
            step(8)
        step(9)
        assert (counts(inner), counts(outer)) == ((1, 2, 2, 1), (2, 4, 2, 1))

    def test_not_isolated(): nest()

    @xla_isolated
    def test_nested_and_cleared(): nest()

    @xla_isolated
    def test_compiled():
        value = torch.ones(3).to("xla")
        for compiled in torch.compile(lambda x: x.sin() * 2, backend="openxla"), torch_xla.compile(lambda x: x.cos() * 2):
            with xla_budget() as first:
                compiled(value)
            with xla_budget() as later:
                for _ in range(3): compiled(value)
            assert (counts(first), counts(later)) == ((1, 1, 0, 0), (0, 3, 0, 0))

    @xla_isolated
    def test_eager_mode():
        torch_xla.experimental.eager_mode(True)
        value = torch.ones(3).to("xla")
        with xla_budget() as spent:
            for _ in range(3): value = value.sin()
        assert counts(spent) == (1, 3, 0, 0)

    @xla_isolated
    @pytest.mark.filterwarnings("error")
    def test_loader_and_gradients():
        weight = torch.ones(3).to("xla").requires_grad_()
        with xla_budget() as spent:
            for batch in MpDeviceLoader([torch.ones(3)] * 5, torch_xla.device()):
                weight.grad = None
                (weight * batch).to(torch.float16).sum().backward()
        assert counts(spent) == (1, 5, 0, 0)
        with xla_budget():
            assert torch.autograd.grad(weight.cpu().sum(), weight)[0].tolist() == [1, 1, 1]

    @xla_spawn(2)
    def test_each_rank(xla_rank):
        with xla_budget() as spent:
            total = xm.all_reduce("sum", torch.ones(1).to("xla"))
            torch_xla.sync()
            if xla_rank: total.item()
        assert counts(spent) == (1, 1, xla_rank, 0)

    @xla_isolated
    @xla_budget(compiles=1)
    def test_decorated(tmp_path): step()

    @xla_isolated(devices=2)
    def test_threads_are_refused():
        from concurrent.futures import ThreadPoolExecutor
        step()
        with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="whole process"):
            pool.submit(xla_budget()(step)).result()

    @xla_isolated
    def test_fails_shape():
        step(4)
        with xla_budget(compiles=0): step(5)

    @xla_isolated
    def test_fails_number():
        step(power=5)
        with xla_budget(compiles=0): step(power=7)

    @xla_isolated
    def test_fails_loop():
        with xla_budget(transfers=1):
            for _ in range(5): step().item()
            step().tolist()

    @xla_isolated
    def test_fails_pending():
        with xla_budget(compiles=0):
            pending = torch.ones(3).to("xla").cos()

    @xla_isolated(devices=2)
    def test_fails_on_another_device():
        with xla_budget(compiles=0):
            pending = torch.ones(3).to("xla:1").cos()

    @xla_isolated
    def test_fails_without_its_sync():
        state = [torch.ones(3).to("xla")]
        def forgetful(): state[0] = state[0].sin()
        for _ in range(2): xla_budget()(forgetful)()
        xla_budget(compiles=0)(forgetful)()

    @xla_isolated
    def test_fails_as_gradients_pile_up():
        weight = torch.ones(3).to("xla").requires_grad_()
        for _ in range(2): weight.sin().sum().backward()
        with xla_budget(compiles=0): weight.sin().sum().backward()

    @xla_spawn(2)
    def test_fails_as_one_rank_reads(xla_rank):
        loss = xm.all_reduce("sum", torch.ones(()).to("xla"))
        with xla_budget():
            if xla_rank == 0: loss.item()
            torch_xla.sync()

    @xla_spawn(2)
    def test_a_read_collective_leaves_nothing_pending():
        with xla_budget() as spent: xm.all_reduce("sum", torch.ones(()).to("xla")).item()
        assert counts(spent) == (1, 1, 1, 0)

    @xla_isolated
    def test_a_budget_changes_nothing():
        from contextlib import nullcontext
        def draw(block):
            torch_xla.manual_seed(1)
            closures = []
            xm.add_step_closure(closures.append, (1,))
            first = torch.rand(2, device="xla")
            with block: second = torch.rand(2, device="xla")
            found = torch.cat([first, second, torch.rand(2, device="xla")]).tolist(), len(closures)
            torch_xla.sync()
            return found
        assert draw(xla_budget()) == draw(nullcontext())

    @xla_isolated
    def test_a_loop_may_end_as_it_began():
        value = torch.ones(3).to("xla")
        (result := value.sin().sum()).item()
        with xla_budget(compiles=0, graphs=2):
            for _ in range(2): (result := value.sin().sum()).item()

    @xla_isolated
    def test_a_step_may_leave_its_sync_to_the_loader(xla_device):
        weight = torch.ones(3).to("xla")
        loader = MpDeviceLoader([torch.ones(3)] * 5, xla_device)
        for number, batch in enumerate(loader):
            if number < 3:
                weight.add_(batch.sin())
            else:
                with xla_budget(compiles=0) as spent: weight.add_(batch.sin())
                assert spent.graphs == 1
        with xla_budget(compiles=0, graphs=2):
            for number, batch in enumerate(loader):
                weight.add_(batch.sin())
                if number == 1: break

    @xla_isolated
    def test_fails_on_a_loaders_short_batch(xla_device):
        for number, batch in enumerate(MpDeviceLoader(torch.ones(11).split(3), xla_device)):
            with xla_budget(compiles=0 if number == 3 else None): total = batch.sin().sum()

    @xla_isolated
    def test_fails_as_a_loaders_step_moves_its_slice(xla_device):
        for number, batch in enumerate(MpDeviceLoader([torch.ones(9)] * 4, xla_device)):
            with xla_budget(compiles=0 if number == 3 else None): part = batch[number : number + 2].sin()

    @xla_isolated
    def test_fails_as_a_pending_constant_changes():
        value = torch.ones(3).to("xla")
        result = value.pow(5)
        with xla_budget(compiles=0): result = value.pow(7)

    @xla_spawn(2)
    def test_a_new_scale_is_not_the_loaders_graph(xla_device):
        owed = []
        for scale, batch in zip([2, 2, 2, 3], MpDeviceLoader([torch.ones(3)] * 4, xla_device)):
            with xla_budget() as spent: xm.all_reduce("sum", [batch], scale=scale)
            owed.append(spent.compiles)
        assert owed == [1, 0, 0, 1]

    @xla_isolated
    def test_a_view_that_autograd_refuses_does_no_harm():
        base = torch.ones(2, requires_grad=True) * 2
        with torch.no_grad(): view = base[:1]
        base.mul_(2)
        with xla_budget(graphs=1): pending = torch.ones(3).to("xla").cos()

    @xla_isolated
    def test_fails_guard():
        @torch.compile(backend="openxla")
        def scale(x, mode): return x * len(mode)
        value = torch.ones(3).to("xla")
        with xla_budget() as spent:
            for _ in range(2): scale(value, "ab")
        assert spent.traces == 1
        with xla_budget(traces=0): scale(value, "cd")

    @xla_isolated(devices=2)
    def test_fails_sharding():
        import torch_xla.distributed.spmd as xs
        xr.use_spmd()
        @torch.compile(backend="openxla")
        def double(x): return x * 2
        rows, columns = torch.ones(4, 4).to("xla"), torch.ones(4, 4).to("xla")
        xs.mark_sharding(rows, xs.Mesh([0, 1], (2,), ("d",)), ("d", None))
        xs.mark_sharding(columns, xs.Mesh([0, 1], (2,), ("d",)), (None, "d"))
        double(rows), double(columns)
        with xla_budget(compiles=0, traces=0): double(rows)

    @xla_isolated(exitcode=0)
    def test_fails_though_it_exits():
        with xla_budget(compiles=0):
            step()
            sys.exit(0)

    @xla_isolated(devices=2)
    def test_workers_are_refused():
        with pytest.raises(RuntimeError, match="only for its own process"), xla_budget():
            torch_xla.launch(step, start_method="fork")

    @xla_isolated
    def test_fails_everywhere():
        with xla_budget(compiles=0, graphs=0, transfers=0, fallbacks=0):
            for n in range(12):
                exec("\\n" * n + f"torch.ones({n} + 1).to('xla').sin().nonzero()")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Suite(tmp_path_factory.mktemp("budget")) as suite:
        suite.write(CASES, xla=True)
        yield suite.run("--xla-costs=2", "--tb=short")


def message(run, name):
    return [line[1:].strip() for line in run.text(name).splitlines() if line.startswith("E ")]


def test_counts(run):
    assert len(run.outcomes) == 30, run.output
    run.expect(**{name: "failed" if "fails" in name else "passed" for name in run.outcomes})


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "shape",
            [
                "1 compile, but the budget allows 0",
                "torch_xla.sync()",
                "an input was f32[4,3] and is now f32[5,3]",
                "a shape changed",
            ],
        ),
        ("number", ["1 compile", "sync()", "a constant was 5 and is now 7", "a Python number"]),
        ("loop", ["6 transfers, but the budget allows 1", "5 x at", ".tolist()", "inside a loop"]),
        ("pending", ["1 compile", "with xla_budget(compiles=0):", "has no torch_xla.sync()"]),
        ("without_its_sync", ["1 compile", "work left pending at", "has no torch_xla.sync()"]),
        ("as_gradients_pile_up", ["1 compile", "work left pending at", "its graph grows"]),
        ("on_a_loaders_short_batch", ["1 compile", "work left pending at", "Likely cause"]),
        ("guard", ["1 trace, but the budget allows 0", "1 x scale at", "mode == 'ab'"]),
        ("sharding", ["1 trace", "1 x double at", "double was traced again: an input's sharding"]),
    ],
)
def test_a_report_has_the_count_the_line_and_the_cause(run, name, lines):
    found = message(run, f"test_fails_{name}")
    found = [line.replace("L['mode']", "mode") for line in found]  # as torch 2.6 writes a guard
    assert len(found) == len(lines), found
    assert all(part in line for part, line in zip(lines, found, strict=True)), found


def test_a_budget_does_not_hide_a_hang(run):
    assert "a read that not every rank makes" in run.text("test_fails_as_one_rank_reads")


def test_a_report_stays_short(run):
    found = message(run, "test_fails_everywhere")
    assert len(found) < 25
    assert "1 x aten::nonzero at <string>:1:" in found
    assert "10 x at other lines" in found


def test_properties_and_the_table(run):
    names = ["xla_compiles", "xla_graphs", "xla_transfers", "xla_fallbacks"]
    assert [run.properties("test_nested_and_cleared")[name] for name in names] == [*"4621"]
    assert run.properties("test_each_rank")["xla_transfers"] == "1"
    table = run.output.partition("compile most\n")[2].splitlines()
    assert table[1].split() == ["12", "12", "12", "12", "0", "test_it.py::test_fails_everywhere"]
    assert "::" in table[2]
    assert "::" not in table[3]
