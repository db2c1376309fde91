"""The `rota` command. `commands/` has its subcommands, `slurm/` the Slurm-named ones, and the rest is shared by both.

People call it in loops, so the frequent commands import little: no typing, dataclasses or pathlib. That is why modules
set `TYPE_CHECKING = False` themselves, and why some imports are inside functions.
"""
