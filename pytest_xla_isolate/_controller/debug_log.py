"""The pytest process: what the controller decides, as lines for pytest's ``--debug`` log."""

from collections.abc import Callable, Iterable, Mapping

from .._model import events, secrets
from .._model.job import Goal, Job
from .._model.steps import Build, Collect, Interpreter, Preload, SetVariables, Step


class DebugLog:
    """Writes lines that show no secret. It is false if nobody reads them, so none need be made."""

    def __init__(
        self, write: Callable[[str], None] | None = None, environment: Mapping[str, str] = {}
    ) -> None:
        self._write = write
        self._secrets = secrets.Secrets(environment.items())

    def __bool__(self) -> bool:
        return self._write is not None

    def __call__(self, text: str, job: Job | None = None) -> None:
        if self._write is None:
            return
        if job is not None:
            goal = "" if job.goal is Goal.TEST else f" ({job.goal.name.lower()})"
            text = f"{job.nodeid}{goal}: {text}"
        self._write(self._secrets.and_those_of(job.settings.env if job else ()).hide(text))


def settings_text(job: Job) -> str:
    settings = job.settings
    given = {
        name: variables_text(settings.env) if name == "env" else secrets.without_secrets(str(value))
        for name, value in settings._asdict().items()
        if value != settings._field_defaults[name]
    }
    return "; ".join(f"{name} {value}" for name, value in given.items()) or "the defaults"


def variables_text(variables: Iterable[tuple[str, str | None]]) -> str:
    return ", ".join(f"{name}={secrets.shown(name, value)}" for name, value in variables) or "none"


def steps_text(steps: Iterable[Step]) -> str:
    return " > ".join(map(_step_text, steps)) or "no more steps"


def _step_text(step: Step) -> str:
    match step:
        case Interpreter(env, _, early) | SetVariables(env, early):
            return f"{type(step).__name__}({variables_text(env + early) if env or early else ''})"
        case Preload(modules, framework):
            return f"Preload({', '.join(modules) if framework else f'{len(modules)} modules'})"
        case Collect(name) | Build(name):
            return f"{type(step).__name__}({name})"
    return type(step).__name__


def event_text(event: events.Event) -> str:
    """One line for an event, without the test's messages and output."""
    match event:
        case events.Report(when, status):
            return f"Report({when} {status})"
        case events.Trouble(text) | events.Stayed(str() as text):
            return f"{type(event).__name__}({text.splitlines()[:1]})"
        case events.SetEarly(variables):
            return f"SetEarly({variables_text(variables)})"
        case events.Phase() | events.Exited() | events.Overdue() | events.OverLimit():
            return repr(event)
        case events.Entered() | events.Used() | events.Collecting() | events.CalledOff():
            return repr(event)
    return type(event).__name__
