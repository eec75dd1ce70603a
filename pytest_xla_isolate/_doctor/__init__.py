"""The pytest process: ``--xla-doctor``, which says whether a run could get the device now.

It only looks. It imports no framework, opens no device and signals no process.
"""
