"""The server's disk: who uses how much of it, and what happens to those who use too much.

survey.py  measures it, in a process of its own
usage.py   reports the latest survey, for `rota storage` and `rota doctor`
limit.py   enforces the limit `storage`
guard.py   passes on the disk guard's warnings, and enforces its bans
logs.py    removes logs, on request and by age
pages.py   the console's storage page, which also shows workspaces, volumes and buckets
"""
