"""A CPU rank's process: runs each collective when it is called, which cuts the graph there."""

from typing import Any

import torch
from torch_xla import _XLAC
from torch_xla._dynamo import dynamo_bridge

from .._errors import CollectiveError
from .operations import Collective, Tensors

__tracebackhide__ = True


def submit(collective: Collective, tensors: Tensors) -> Tensors:
    if collective.tracer:
        raise CollectiveError(
            f"{collective.call.name} was called inside {collective.tracer}, where it has to be part"
            f" of the graph. Use --xla-collectives=lazy.\n    at {collective.call.where}"
        )
    # One computation for all. `sync_xla_data` would donate buffers that other graphs still need.
    _XLAC._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=False)
    inputs = [tensor.detach().contiguous() for tensor in _XLAC._xla_get_cpu_tensors(list(tensors))]
    results = [
        tensor.new_empty(shape) for tensor, shape in zip(inputs, collective.shapes, strict=True)
    ]
    collective.run(inputs, results)
    return [result.to(tensors[0].device) for result in results]


def interpret_graphs_with_collectives() -> None:
    """Have torch.compile run a graph that has a collective on lazy tensors, at each call.

    The openxla backend replays one recorded computation, but an eager collective ends that early.
    Other graphs compile as usual.
    """
    original = dynamo_bridge.extract_compiled_graph_helper

    def extract(module: Any, args: Any) -> Any:
        graphs = [part.graph for part in module.modules() if hasattr(part, "graph")]
        if not any("c10d" in str(node.target) for graph in graphs for node in graph.nodes):
            return original(module, args)

        def run(*args: Any) -> Any:
            device = _XLAC._xla_get_default_device()
            _XLAC._set_all_reduce_token(device, None)  # a compiled graph has a token of its own
            results = module(*args)
            _XLAC._set_all_reduce_token(device, None)
            # A compiled graph leaves nothing pending, so a loop around it need not sync.
            leaves = torch.utils._pytree.tree_leaves(results)
            tensors = [t for t in leaves if isinstance(t, torch.Tensor) and t.device.type == "xla"]
            _XLAC._xla_sync_multi(tensors, devices=[], wait=True, sync_xla_data=False)
            return results

        return run

    dynamo_bridge.extract_compiled_graph_helper = extract
