"""The pytest process: ``--xla-trace``, which writes the run as a timeline.

The file is in the array form of Chrome's trace format. Each span is appended as it ends, so memory
does not grow, xdist's workers share the file, and Perfetto opens even that of a killed run.
"""
