"""The server's config.toml."""

from rota.config.reading import database_url, has_changed, read_config
from rota.config.sections import Config, Local, Server, Services, SimulatedCard

__all__ = ["Config", "Local", "Server", "Services", "SimulatedCard", "database_url", "has_changed", "read_config"]
