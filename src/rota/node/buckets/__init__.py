"""Gives a job its buckets through rclone, and sees that what it wrote reaches them.

An engine puts a plan in the spool. The supervisor's `Buckets` then starts a *carrier*: a process outside the job's
tree, which mounts or copies each bucket, mends a mount that dies, and drains them all when the job is gone.
"""
