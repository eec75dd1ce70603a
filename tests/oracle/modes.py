"""The ways to run a suite, each with what plain pytest must be given to predict it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Mode:
    args: str = ""
    some: str = ""  # the marker that stands for SOME in a suite
    every: str = ""  # the one that stands for EVERY
    rule: str = ""  # the keys of a rule that matches every test
    env: dict = field(default_factory=dict)  # plain pytest runs under these variables
    alone: bool = False  # plain pytest runs each file alone
    ranks: int = 1  # the body of a test that passes runs this often
    ordered: bool = True  # tests run in plain pytest's order, so `-x` stops at the same one


ALL, IMPORTS, SHARED = "--xla-isolate=all", "--xla-isolate=imports", "--xla-isolate=shared"
SHARP = {"FLAVOUR": "sharp"}

MODES = {
    "marked": Mode(some="xla_isolated"),
    "all": Mode(ALL),
    "fresh": Mode(some="xla_isolated(fresh=True)"),
    "env": Mode(every=f"xla_isolated(env={SHARP})", env=SHARP),
    "class": Mode(every="xla_isolated(scope='class')"),
    "module": Mode(every="xla_isolated(scope='module')"),
    "session": Mode(every="xla_isolated(scope='session')", ordered=False),
    "ranks": Mode(every="xla_spawn(2)", ranks=2),
    "jobs": Mode(f"{ALL} --xla-jobs=2", ordered=False),
    "imports": Mode(IMPORTS, alone=True),
    "imports-fresh": Mode(IMPORTS, some="xla_isolated(fresh=True)", alone=True),
    "imports-env": Mode(IMPORTS, rule="env = { FLAVOUR = 'sharp' }", env=SHARP, alone=True),
    "imports-ranks": Mode(IMPORTS, every="xla_spawn(2)", ranks=2, alone=True),
    "shared": Mode(SHARED),
    "shared-marked": Mode(SHARED, some="xla_isolated", ordered=False),
    "shared-jobs": Mode(f"{SHARED} --xla-jobs=2", ordered=False),
    "shared-env": Mode(SHARED, rule="env = { FLAVOUR = 'sharp' }", env=SHARP),
}
