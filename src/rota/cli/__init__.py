"""The `rota` command, one module for each group of commands.

People call it in loops, so the frequent commands import little: no typing, dataclasses or pathlib.
"""
