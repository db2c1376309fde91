"""The server's config.toml: sections.py defines its keys, and reading.py reads it and reports mistakes."""

from rota.server.config.reading import database_url, has_changed, read_config
from rota.server.config.sections import Config, Local, Server, Services, SimulatedCard

__all__ = ["Config", "Local", "Server", "Services", "SimulatedCard", "database_url", "has_changed", "read_config"]
