"""The disk guard: a process that keeps runs on this machine from filling the filesystems that the server uses.

It works without quotas, and goes on while the server is down. For bytes and for inodes alike:

1. It holds a reserve, and polls the free space, more often as that nears the margin (levels.py).
2. Near the margin it warns the runs that are growing fastest.
3. At the margin it pauses every run for a moment, and finds who is responsible (growth.py). The others go on
   at once, and get part of the reserve.
4. The responsible runs are killed, and their owner can start nothing until space has been freed (watch.py).

messages.py has all that it shares with the server.
"""
