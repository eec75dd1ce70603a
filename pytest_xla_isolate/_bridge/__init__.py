"""The pytest process: turns items into jobs, and attempts into reports."""
