"""How the cloud providers differ, as far as the server needs to know."""

from dataclasses import dataclass

SKYPILOT = "0.14.1"  # worker/ calls parts that change between releases

# A virtual machine that only powers off goes on being charged for, so it asks Azure to take it back.
_DEALLOCATE = """\
python3 - <<'END'
import json, urllib.request as web
def ask(url, headers, data=None):
    return web.urlopen(web.Request(url, data, headers), timeout=60).read()
def own(path):
    return json.loads(ask("http://169.254.169.254/metadata/" + path, {"Metadata": "true"}))
api = "https://management.azure.com"
token = own("identity/oauth2/token?api-version=2018-02-01&resource=" + api + "/")["access_token"]
machine = own("instance/compute?api-version=2021-02-01")["resourceId"]
ask(api + machine + "/deallocate?api-version=2024-07-01", {"Authorization": "Bearer " + token}, b"")
END"""
# A login lacks the pod's variables, which its first process has.
_REMOVE_POD = """xargs -0 sh -c 'env "$@" sh -c "runpodctl remove pod \\$RUNPOD_POD_ID"' sh </proc/1/environ"""
# Azure's images come with NCCL settings that are wrong for many of its machines.
_NO_NCCL_CONF = "mv /etc/nccl.conf /etc/nccl.conf.bak"
_NO_FIREWALL = "{} has no firewall, so each machine's SSH port is open to the world. Only the pool's key is let in."


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    title: str
    region: str  # for a pool that names none
    credentials: str  # their folder in the server's home
    login: str  # the command that makes them
    halt: str = "poweroff"  # the command by which a machine ends its own hourly charge
    virtual: bool = True  # or else its machines are containers, with no firewall, mounts, peers or way to stop
    setup: str = ""  # a command that root runs on each machine before its job

    @property
    def caution(self) -> str:
        return "" if self.virtual else _NO_FIREWALL.format(self.title)


PROVIDERS = {
    each.name: each
    for each in (
        Provider("aws", "AWS", "us-east-1", ".aws", "aws configure"),
        Provider("gcp", "Google Cloud", "us-central1", ".config/gcloud", "gcloud auth application-default login"),
        Provider("azure", "Azure", "eastus", ".azure", "az login", _DEALLOCATE, setup=_NO_NCCL_CONF),
        Provider("runpod", "Runpod", "US", ".runpod", "runpod config", _REMOVE_POD, virtual=False),
    )
}
