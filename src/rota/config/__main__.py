"""`python -m rota.config FILE` says what a server would find wrong with it, if anything."""

import sys
from pathlib import Path

from rota.config import read_config
from rota.model.errors import RotaError

try:
    read_config(Path(sys.argv[1]))
except RotaError as error:
    sys.exit(str(error))
