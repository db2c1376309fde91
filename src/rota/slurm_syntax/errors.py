"""The errors of the Slurm-named commands, whose scripts expect Slurm's exit statuses."""

from rota.model.errors import BadOption


class Usage(BadOption):
    """A usage error, with its exit status. `plain` leaves `error:` out of its line, as getopt does."""

    def __init__(self, message: str, status: int = 255, plain: bool = False) -> None:
        super().__init__(message)
        self.status, self.plain = status, plain
