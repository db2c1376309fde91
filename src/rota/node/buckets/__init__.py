"""Gives a job its buckets through rclone, and makes sure that what it wrote reaches them.

An engine puts a plan in the spool (plans.py). The supervisor (client.py) then starts the *mounter* (mounter.py), a
process outside the job's tree. That mounts each bucket (mounts.py) or copies it in (copies.py), and restarts a mount
that dies. When the job is gone it does the *stage-out*: it uploads every write that the store does not have yet.
If the supervisor dies first, resume.py finishes the stage-out. Messages and files call a finished one `drained`.
"""
