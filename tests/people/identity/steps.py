"""What the tests of identities have people do."""

import re
from pathlib import Path


def sh(person, script, *options, status=0):
    """Run a script as a job, and return what it prints."""
    return person("run", "--memory=100M", *options, "--", "sh", "-ec", script, status=status).stdout


def team(server, name, *members):
    """Add a team with those members, and return its workspace's path."""
    server("team", "add", name)
    for member in members:
        server("user", "set", member.name, "--team", name)
    return server.home / "workspaces/teams" / name


def can_read(person, path):
    return person.execute("cat", path, status=None).returncode == 0


def can_write(person, path):
    return person.execute("sh", "-c", f"echo more >> {path}", status=None).returncode == 0


def places(result):
    """Return the folders that a removal names."""
    return [Path(each) for each in re.findall(r"/\S+/removed/[^\s,]+", result.stderr)]
