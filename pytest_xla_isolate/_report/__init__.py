"""The pytest process: from the log of an attempt to what the user reads."""
