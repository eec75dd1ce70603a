"""The pytest process: runs jobs in other processes. It imports no pytest, and no test.

The ``Scheduler`` gives each job to a ``Slot``. A slot gets it a lease, has a ``WorkerGroup`` run
it, and judges what happened. A group's participants are ``LocalProcesses``, which a fork server
starts, and in a pod also ``RemoteHosts``.
"""
