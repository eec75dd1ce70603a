"""Names, for each check that failed, the setting to fall back on."""

FALLBACKS = {}


def pytest_itemcollected(item):
    FALLBACKS[item.nodeid] = item.obj.__doc__


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("failed") + terminalreporter.getreports("error"):
        if report.nodeid in FALLBACKS:
            terminalreporter.write_line(f"{report.head_line} failed. {FALLBACKS[report.nodeid]}")
