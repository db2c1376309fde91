"""Workflows: graphs of steps that run in order, on demand or on a cron schedule.

manifest.py    the format of a workflow's manifest
service.py     stores workflows, and starts and stops their executions
executions.py  submits an execution's steps as runs
policy.py      the states of steps, what a rerun keeps, and when a schedule fires
cron.py        starts workflows at those times
"""
