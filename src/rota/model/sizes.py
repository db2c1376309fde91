"""Limits on input that the client checks too, before it sends anything."""

MAX_SCRIPT = 4 << 20
MAX_BODY = 32 << 20
MAX_MANIFEST = 1 << 20
MAX_MANIFESTS = 200  # files, in one apply
MAX_BATCH = 1000
MAX_TASKS = 100_000  # in an array
