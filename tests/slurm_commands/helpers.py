"""Helpers for the tests of squeue, sacct, scontrol and the other commands that query jobs."""

import re


def sbatch(who, *options, script="true"):
    return int(who("sbatch", "--parsable", "--mem=64M", *options, "--wrap", script).stdout)


def lines(who, *command, **options):
    return who(*command, **options).stdout.splitlines()


def queued(who, letters, *options):
    return lines(who, "squeue", "-h", "-o", letters, *options)


def accounted(who, fields, *options):
    return lines(who, "sacct", "-nP", "-o", fields, *options)


def described(who, *what):
    """Return the KEY=VALUE pairs of `scontrol show`, each value up to its first space."""
    return dict(re.findall(r"(\S+?)=(\S*)", who("scontrol", "show", *what).stdout))
