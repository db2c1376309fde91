"""Workflows: graphs of steps that run in order, on demand or on a cron schedule."""
