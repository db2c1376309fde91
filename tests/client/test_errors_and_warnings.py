"""The SDK explains a wrong call, and passes on the server's warnings."""

from datetime import timedelta

import pytest

import rota
from rota import Client
from rota.model.errors import BadInput


def test_odd_calls_get_an_error_and_no_traceback(lab):
    assert "not a GPU request" in lab("submit", "--gpus", "0.5", "--", "true", status=2).stderr
    assert lab.execute("sh", "-c", "rota run -- echo hi >&-").stderr == ""
    with rota.Client(home=lab.home) as client:
        for call, said in [
            (lambda: client.submit(["true"], time=timedelta(hours=1)), "timedelta"),
            (lambda: client.submit(["true"], gpu=1), "There is no option or field 'gpu'"),
            (lambda: client.submit_many([{"cmd": ["true"]}]), "Item 1: There is no option or field 'cmd'"),
            (lambda: client.submit_many([["true"]]), "Each job is a dict"),
            (lambda: client.wait([1000, 1001]), "takes one run"),
        ]:
            with pytest.raises(BadInput, match=said):
                call()


def test_the_sdk_raises_the_servers_warnings(lab):
    lab("limits", "set", "--default", "max_runtime=1h")
    with Client(home=lab.home) as client:
        with pytest.warns(UserWarning, match="max_runtime is 1h"):
            client.submit(["true"], time=0, hold=True)
        with pytest.warns(UserWarning, match="max_runtime is 1h"):
            client.submit_many([{"command": ["true"], "time": 0, "hold": True}])
