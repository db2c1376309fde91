"""Backs up a server while it runs, and restores one."""
