"""What a command asks of systemd before it starts a server. tests/machines has the same under a real one."""

import os
from pathlib import Path

import pytest

from rota.client import user_manager


@pytest.mark.parametrize(("setting", "asks"), [("", True), ("1", False)])
def test_systemd_is_asked_from_a_login_unless_that_is_turned_off(monkeypatch, setting, asks):
    commands = []
    with monkeypatch.context() as patch:
        patch.setenv("ROTA_NO_SYSTEMD", setting)
        patch.setattr(os.path, "isdir", lambda _: True)
        patch.setattr(Path, "read_text", lambda _: "0::/user.slice/user-1000.slice/session-1.scope\n")
        patch.setattr(user_manager, "_succeeds", lambda *command: commands.append(command))
        user_manager.prepare("/home/ann/rota")
    assert bool(commands) is asks
