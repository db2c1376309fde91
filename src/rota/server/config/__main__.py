"""`python -m rota.server.config FILE` says what a server would find wrong with it, if anything."""

import sys
from pathlib import Path

from rota.model.errors import RotaError
from rota.server.config import read_config

try:
    read_config(Path(sys.argv[1]))
except RotaError as error:
    sys.exit(str(error))
