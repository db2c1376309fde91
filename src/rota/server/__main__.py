"""`python -m rota.server HOME [READY_FD]` runs the server."""

import gc
import sys

gc.disable()  # until it serves: a start makes hardly any garbage, and looking for it takes a fifth of the time

from rota.server.main import main  # noqa: E402

sys.exit(main(sys.argv[1:]))
