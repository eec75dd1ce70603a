"""A suite as plain data, and the files and arguments that it has in a mode."""

import re
import shlex
from dataclasses import dataclass

NOTES = """\
import os

def note(topic, *words):
    with open(os.path.join(os.path.dirname(__file__), topic + ".log"), "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")
"""


@dataclass(frozen=True)
class Suite:
    """The files of a suite, and how to run it.

    In a file, SOME stands for the marker of a mode that marks chosen tests, and EVERY for that of
    a mode that marks them all. Where the mode has no such marker, the line is left out. Every suite
    can import `note(topic, *words)` from `notes`, which adds a line to `topic.log`.
    """

    files: dict
    args: tuple = ()
    second_run: bool = False  # it starts with the failures that plain pytest has cached
    leaks: bool = False  # one file's import changes what another's tests see
    refusals: tuple = ()  # the run may stop before any test, with an error that has one of these

    def files_for(self, mode):
        files = {"pytest.ini": "[pytest]\nmarkers =\n  slow\n  quick\n", "notes.py": NOTES}
        for name, text in self.files.items():
            for word, marker in (("SOME", mode.some), ("EVERY", mode.every)):
                if marker:
                    text = text.replace(word, f"pytest.mark.{marker}")
                else:
                    text = re.sub(rf".*{word}.*\n", "", text)
            files[name] = text
        if mode.rule:
            files["rules.toml"] = f"[[rule]]\nmatch = '*'\n{mode.rule}\n"
        return files

    def args_for(self, mode):
        """The arguments that the mode's run and plain pytest's have in common."""
        return [arg for arg in self.args if mode.ordered or arg != "-x"]


def options_of(mode):
    return [*mode.args.split(), *["--xla-rules=rules.toml"] * bool(mode.rule)]


def as_script(suite, mode):
    """Return shell commands that write the suite into the working directory, and run it."""
    lines = []
    for name, text in suite.files_for(mode).items():
        if "/" in name:
            lines.append(f"mkdir -p {name.rpartition('/')[0]}")
        lines.append(f"cat > {name} <<'END'\n{text.strip()}\nEND")
    plain = [f"{name}={value}" for name, value in mode.env.items()]
    plain += ["python", "-m", "pytest", "-p", "no:pytest_xla_isolate"]
    fill_cache = [shlex.join(plain) + "; rm -f *.log  # fills the cache"] * suite.second_run
    alone = ", on each file alone" * (mode.alone and suite.leaks)
    lines += [*fill_cache, f"{shlex.join(plain + suite.args_for(mode))}  # expected{alone}"]
    ours = ["python", "-m", "pytest", *options_of(mode), *suite.args_for(mode)]
    return "\n".join([*lines, "rm -rf *.log .pytest_cache", *fill_cache, shlex.join(ours)])
