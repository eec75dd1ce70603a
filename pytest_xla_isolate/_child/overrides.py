"""A new interpreter: the options whose effect belongs to the pytest process alone."""

# Those that do not exist are left out.
OVERRIDES: dict[str, object] = {
    # Selection is done.
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "pyargs": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "maxfail": 0,
    # Results and state on disk.
    "cacheclear": False,
    "xmlpath": None,
    "pastebin": None,
    "log_file_mode": "a",
    "cov_append": True,
    "htmlpath": None,
    "report_log": None,
    "json_report": False,
    "clean_alluredir": False,
    # xdist.
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
}
