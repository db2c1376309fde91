"""`python -m rota.server HOME [READY_FD]` runs the server."""

import gc
import sys

gc.disable()  # until `serve` is ready: start-up makes little garbage, and collecting takes a fifth of its time

from rota.server.main import main  # noqa: E402

sys.exit(main(sys.argv[1:]))
