"""Readers of traces, which are records of past work. `files.py` detects the format, and each format has a module."""
