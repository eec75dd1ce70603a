"""The pytest process: which steps each job's processes take, and which are worth a layer.

It starts nothing. A layer is worth its cost where processes that have shared their steps go on
differently: before the tests of one file, say, or before the files of one environment.
"""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from .. import _frameworks
from .._model.events import SetEarly
from .._model.hosts import Host
from .._model.job import Goal, Job
from .._model.settings import Environment
from .._model.steps import (
    Build,
    Collect,
    Interpreter,
    Preload,
    PytestProcess,
    SetVariables,
    StartPytest,
    Step,
    Steps,
)
from .context import Context

UNTIL_THE_END = 2**62
_HASH_SEEDS = ("1", "2")  # ranks need two, or code that walks a set would agree by luck


class Plan:
    """The steps of the run's jobs. They change only as it is learnt what cannot be cached."""

    def __init__(self, context: Context, host: Host) -> None:
        self.has_the_pytest_process = False  # as a layer
        self.unsafe: set[Steps] = set()  # they lead to a process that must not be forked
        self._context = context
        self._host = host
        self._sets_variables_late = True  # until a plugin is seen to read one sooner
        self._early: dict[tuple[str, Environment], Environment | None] = {}
        self._tried: dict[tuple[str, Environment], set[Environment]] = {}
        self._unsafe_imports: set[tuple[str, Environment]] = set()
        self._safe_imports: set[tuple[str, Environment]] = set()
        self._ways: dict[Steps, set[Hashable]] = defaultdict(set)
        self._last_use: dict[Steps, int] = {}
        self._last_of_file: dict[str, int] = {}

    def add(self, jobs: Sequence[Job], count_processes: Callable[[Job], int]) -> None:
        for before, job in zip([None, *jobs], jobs, strict=False):
            self._last_of_file[job.file] = job.index
            is_cached = self.may_cache(job) and not job.settings.lasts
            for rank in self.ranks(job, count_processes(job)) if is_cached else ():
                steps = _shape(self.steps(job, rank))
                for depth, following in enumerate([*steps[1:], (job.index, rank)], start=1):
                    self._last_use[steps[:depth]] = job.index
                    ways = self._ways[steps[:depth]]
                    if len(ways) < 2 and not (job.shares_with(before) and depth == len(steps)):
                        ways.add(following)

    def may_cache(self, job: Job) -> bool:
        return self._context.options.forks and not job.settings.fresh

    def ranks(self, job: Job, processes: int) -> Sequence[int | None]:
        return range(processes) if processes > 1 else [None]

    def could_use_the_pytest_process(self, job: Job) -> bool:
        return self.may_cache(job) and self._was_collected_here(job)

    def _was_collected_here(self, job: Job) -> bool:
        return not (job.source or job.settings.env or self._context.options.isolate == "shared")

    def steps(self, job: Job, rank: int | None) -> Steps:
        """The steps of one of the job's processes, without those for prefork fixtures."""
        if rank is None and self.has_the_pytest_process and self.could_use_the_pytest_process(job):
            return (PytestProcess(),)
        if job.settings.lasts:
            collection = dataclasses.replace(
                job.collection, has_ranks=job.settings.spawn, is_shown=job.goal is Goal.LISTING
            )
            return Interpreter(job.settings.env, self._hash_seed(job, rank)), collection
        settings, early = job.settings, self._early.get(_import_of(job), ())
        interpreter = Interpreter(settings.env, self._hash_seed(job, rank), early or ())
        steps: Steps = ()
        for step in self._in_order(interpreter, [] if early is None else self._preloads(job, rank)):
            steps += () if isinstance(step, Preload) and (*steps, step) in self.unsafe else (step,)
        has_cpu_devices = self._host.kind == "CPU" and not (self._host.simulated or settings.spawn)
        collect = Collect(
            job.file,
            None if settings.script else settings.args,
            settings.devices if has_cpu_devices else None,
        )
        return (*steps, StartPytest(job.source is not None, rank), collect)

    def _in_order(self, interpreter: Interpreter, preloads: list[Preload]) -> Steps:
        """Each variable is set as late as it may be, so that more environments share the start."""
        name = preloads[0].framework if preloads and self._sets_variables_late else None
        if name is None or not (late := _frameworks.by_module(name).read_last):
            return interpreter, *preloads

        def those(variables: Environment, are_late: bool) -> Environment:
            return tuple(pair for pair in variables if pair[0].startswith(late) == are_late)

        env, early, packages = interpreter.env, interpreter.early, preloads[0].modules
        return (
            Interpreter(those(env, False), interpreter.hash_seed, those(early, False)),
            Preload(packages[:-1], name),
            SetVariables(those(env, True), those(early, True)),
            Preload(packages[-1:], name),
            *preloads[1:],
        )

    def _hash_seed(self, job: Job, rank: int | None) -> str:
        """Fixed, so that a file's imports agree on the order of parameters taken from a set."""
        given = dict(job.settings.env).get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED")) or ""
        return given if given.isdigit() else _HASH_SEEDS[(rank or 0) % len(_HASH_SEEDS)]

    def _preloads(self, job: Job, rank: int | None) -> list[Preload]:
        if not self.may_cache(job):
            return []
        source = job.source or self._context.imported()
        packages = _frameworks.by_module(source.framework).packages if source.framework else ()
        preloads = [Preload(packages, source.framework)]
        # A listed file's own layer has its libraries, but ranks cannot share that one.
        wanted = job.source is None or (rank is not None and (source.at_import or not packages))
        if source.libraries and wanted and _import_of(job) not in self._early:
            preloads.append(Preload(source.libraries))
        return preloads

    def learn(self, job: Job, steps: Steps, found: SetEarly) -> bool:
        """A variable was set after a preloaded library had read it. Whether the steps change."""
        if found.by_a_step:
            self._sets_variables_late = False
            return True
        key, preloads = _import_of(job), [step for step in steps if isinstance(step, Preload)]
        tried, variables = self._tried.setdefault(key, set()), found.variables
        if preloads and preloads[-1].framework:
            setting = (step for step in steps if isinstance(step, Interpreter | SetVariables))
            tried.add(tuple(sorted(pair for step in setting for pair in step.early)))
        # If they do not settle, the file imports its framework itself.
        self._early[key] = None if variables in tried or len(tried) > 2 else variables
        return bool(preloads)

    def is_worth_a_layer(self, job: Job, steps: Steps, following: Step | None) -> bool:
        if job.settings.lasts:
            return False
        if any(steps[:depth] in self.unsafe for depth in range(1, len(steps) + 1)):
            return False
        if following is None and _import_of(job) in self._unsafe_imports:
            return False
        if isinstance(following, Preload) and isinstance(steps[-1], Interpreter):
            return False
        if isinstance(steps[-1], SetVariables):
            return False
        if job.goal is Goal.LISTING:  # nothing is planned yet, and the listing is its file's layer
            return following is not None
        if isinstance(steps[-1], StartPytest):  # see ``last_use``
            return True
        # A pod cannot start a test again, so its files must show what they set beforehand.
        is_in_a_pod = job.settings.spawn and self._context.options.pod
        if following is None and (job.prefork or is_in_a_pod):
            return True
        return self.is_shared(steps)

    def is_shared(self, steps: Steps) -> bool:
        """Whether processes go on differently after those steps."""
        return _shape(steps) not in self._ways or len(self._ways[_shape(steps)]) > 1

    def note_the_import(self, job: Job, is_safe: bool) -> None:
        (self._safe_imports if is_safe else self._unsafe_imports).add(_import_of(job))

    def may_start_a_runtime(self, job: Job, steps: Steps) -> bool:
        """Whether those steps could start a runtime: no process has taken them without one."""
        is_seen = _import_of(job) in self._safe_imports or self._was_collected_here(job)
        had_the_cpu = self._context.options.isolate == "shared"  # when its conftests ran here
        unseen = (StartPytest, Collect) if job.settings.env or had_the_cpu else (Collect,)
        return any(isinstance(step, Build if is_seen else (Build, *unseen)) for step in steps)

    def last_use(self, steps: Steps, job: Job | None = None) -> int:
        """The index of the last job that needs that layer.

        A session lasts, so that its conftests' hooks clean up after the last test and no sooner.
        """
        if isinstance(steps[-1], StartPytest):
            return UNTIL_THE_END
        otherwise = self._last_of_file.get(job.file, -1) if job else -1
        return self._last_use.get(_shape(steps), otherwise)


def _import_of(job: Job) -> tuple[str, Environment]:
    return job.file, job.settings.env


def _shape(steps: Steps) -> Steps:
    """The steps without their early variables, which are learnt only as the run goes on."""
    return tuple(
        dataclasses.replace(step, early=())
        if isinstance(step, Interpreter | SetVariables) and step.early
        else step
        for step in steps
    )
