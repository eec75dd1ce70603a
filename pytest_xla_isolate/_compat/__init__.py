"""Any process: every private name of pytest and pluggy that we use, each with why."""
