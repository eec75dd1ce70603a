"""Any process: PyTorch/XLA. Importing this package imports neither torch nor torch_xla."""

import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..._model.costs import Costs
from ..base import Framework, KnownError, RankRuntime, Spend, Work

if TYPE_CHECKING:
    from ..._model.job import Placement
    from .counters import Counters

_KNOWN_ERRORS = (
    KnownError(
        "Runtime is already initialized",
        "the device was touched before xmp.spawn",
        "Move that into the worker, or mark the test with @xla_spawn instead.",
    ),
    KnownError(
        "XRT memory handle not found",
        "the TPU was reset under a live client: 1-core and 8-core work shared a process",
        "Split them: @xla_isolated for the 1-core test, @xla_spawn(8) for the other.",
    ),
    KnownError(
        "Unsupported nprocs",
        "xmp.spawn takes only nprocs=1 or None",
        "@xla_spawn(N) takes other sizes.",
    ),
    KnownError(
        "Invalid device string",
        "something other than an index was passed as a device",
        "Use the xla_device fixture, or torch_xla.device() without arguments.",
    ),
    KnownError(
        "tensor_methods::all_reduce",
        "CPU tensors reached a collective: the model was never moved to the device",
        "Call model.to(device) before the optimizer is made.",
    ),
    KnownError(
        "device_ready_queues_",
        "backward() ran on the CPU before the device was first touched, so torch saw no device",
        "Call torch_xla.device() first, or take the xla_device fixture.",
    ),
)


class TorchXla(Framework):
    """The adapter for torch_xla.

    It asks the native module, since most of torch_xla's Python functions start the runtime.
    """

    module = "torch_xla"
    packages = ("torch", "torch_xla")
    read_at_import = ("XLA_", "PT_XLA_", "TF_", "TORCH", "PYTORCH_", "ATEN_", "C10_")
    read_last = ("XLA_", "PT_XLA_")
    tested = (2, 6), (2, 9)
    known_errors = _KNOWN_ERRORS
    waits_for_peers_in = "torch/distributed/"

    def __init__(self) -> None:
        super().__init__()
        self._counting: Counters | None = None
        self._was_imported_ahead = False  # of this process, in a fork server

    @property
    def _native(self) -> Any:
        return getattr(sys.modules[self.module], "_XLAC", None)

    def runtime_started(self) -> bool:
        ask = getattr(self._native, "_xla_runtime_is_initialized", None)
        # `is True`, because a suite may have put a mock in torch_xla's place.
        return ask is not None and ask() is True

    def runtime_starters(self) -> tuple[object, list[str]]:
        """Name the native functions. A start from C++, as for ``device="xla"``, passes none."""
        words = ("device", "process", "client", "seed", "step_marker")
        return self._native, [name for name in dir(self._native) if any(w in name for w in words)]

    def backend(self) -> str | None:
        devices = self._native._xla_get_runtime_devices()
        return str(devices[0]).partition(":")[0] if devices else None

    def attach(self) -> None:
        self._counters()
        if "--xla_dump_to" in os.environ.get("XLA_FLAGS", ""):  # set if the file has a budget
            from . import loader_steps

            loader_steps.watch()
        if self._was_imported_ahead:
            self._take_a_debug_file()

    def _take_a_debug_file(self) -> None:
        """Give this fork its own file for PT_XLA_DEBUG, since each fork deletes it at exit."""
        module: Any = sys.modules[self.module]
        if isinstance(shared := getattr(module, "_tmp_fname", None), str) and shared:
            if os.environ.get("XLA_FNTRACKER_FILE") == shared:
                del os.environ["XLA_FNTRACKER_FILE"]
            module._fd, module._tmp_fname = module._setup_debug_env()

    def _counters(self) -> "Counters":
        if self._counting is None:
            from .counters import Counters

            self._counting = Counters(self._native)
        return self._counting

    def work(self) -> Work:
        return self._counters().work()

    def costs(self) -> Costs:
        counters = self._counters()
        return counters.costs() if self.runtime_started() else Costs(traces=counters.traces.count)

    def pending_work(self) -> str:
        from . import pending

        return pending.describe()

    def has_compiled(self, work: str) -> bool:
        from . import loader_steps

        return loader_steps.has_run(work)

    def rank(self) -> int | None:
        is_one_of_several = self._native._xla_get_num_processes() > 1
        return int(self._native._xla_get_default_device_ordinal()) if is_one_of_several else None

    def watch_costs(self, spend: Spend) -> None:
        from . import loader_steps, spending

        loader_steps.watch()
        spending.watch(self._counters(), spend)

    def watched_settings(self) -> dict[str, Callable[[], Mapping[str, object]]]:
        return {
            "torch": lambda: {"torch's default dtype": sys.modules["torch"].get_default_dtype()}
        }

    def compute_something(self) -> None:
        """Compute and read one tensor. A sync would run pending work too, and move the seed."""
        torch = sys.modules["torch"]
        given = torch.full((1, 7, 1, 3), 3, dtype=torch.int32, device="cpu").to("xla")
        result = (given * given).cpu()
        self._native._xla_wait_device_ops([])  # a run is counted only once it is over
        if (found := set(result.flatten().tolist())) != {9}:
            raise ArithmeticError(f"the device says that 3 * 3 is {found}")

    def finds_its_chips(self) -> bool:
        return self.is_installed()

    def shares_its_counts(self) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        return not is_main and self.runtime_started() and len(self._native._xla_get_devices()) > 1

    def cpu_variables(self, devices: int | None) -> dict[str, str]:
        return {"PJRT_DEVICE": "CPU"} | ({"CPU_NUM_DEVICES": str(devices)} if devices else {})

    def prepare_fork_server(self, for_ranks: bool) -> None:
        # So that each fork need not import them. This starts and changes nothing.
        from . import counters, loader_steps, ranks  # noqa: F401

        self._was_imported_ahead |= bool(sys.modules.get(self.module))
        if sys.modules.get("torch.autograd") and sys.modules.get("_XLAC"):  # so not a suite's mock
            from . import autograd  # noqa: F401
        if for_ranks:
            ranks.collectives().prepare_fork_server()
        # It waits for the device, and exits 1 on an error from a computation nobody looked at.
        if handler := getattr(sys.modules.get(self.module), "_prepare_to_exit", None):
            atexit.unregister(handler)
            atexit.register(handler)

    def device(self) -> Any:
        return importlib.import_module(self.module).device()

    def start_ranks(self, placement: "Placement") -> RankRuntime:
        from . import ranks

        return ranks.start(placement)
