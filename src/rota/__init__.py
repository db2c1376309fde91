"""Rota shares GPUs between people. Programs start at `rota.client.sdk.Client`, also `rota.Client`."""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.reporting import parameters as parameters
    from rota.client.reporting import report as report
    from rota.client.sdk import Client as Client
else:

    def __getattr__(name: str) -> object:
        # Every command imports this package, and none of the frequent ones can afford the SDK.
        if name in ("report", "parameters"):
            from rota.client import reporting

            return getattr(reporting, name)
        if name != "Client":
            raise AttributeError(f"module 'rota' has no attribute {name!r}")
        from rota.client.sdk import Client

        return Client
