"""What every part of the server shares.

core.py          `Core`, which holds the parts and runs their start-up and loops
hooks.py         the points at which features take part in the server's work
live.py          the runs that have not ended, and the one place where a run changes
pool_state.py    a pool with its engine and its nodes
tasks.py         background tasks that fail alone
permissions.py   the checks of who may do what
audit.py         the audit log
programs.py      a program that runs for as long as a stream to or from it lasts
store/           the database
"""
