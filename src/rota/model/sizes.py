"""Limits on input. The client checks what it can, before it sends anything."""

MAX_SCRIPT = 4 << 20
MAX_BODY = 32 << 20
MAX_CALLS = 512  # calls under way from one origin, unless config.toml says otherwise
MAX_QUEUED = 200_000  # one person's runs that have not ended, unless config.toml says otherwise
MAX_MANIFEST = 1 << 20
MAX_MANIFESTS = 200  # files, in one apply
MAX_RESOURCES = 2000  # resources, in one apply
MAX_FILE = 1 << 40  # for `rota cp`
MAX_SECRET = 64 << 10
MAX_SQL = 1 << 20
MAX_BATCH = 1000
MAX_TASKS = 100_000  # in an array
MAX_FOLDER, MAX_FOLDER_ENTRIES = 1 << 30, 100_000
MAX_ARCHIVE = MAX_FOLDER + 2560 * MAX_FOLDER_ENTRIES  # with each entry's headers

RESERVE = 16 << 20  # of the server's disk, kept for recording what becomes of the runs that it has
