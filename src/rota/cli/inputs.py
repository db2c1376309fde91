"""Reads the file that an argument names."""

from rota.model.errors import BadInput, quoted


def read_file(path: str, most: int) -> bytes:
    """`-` is standard input. A file that is too large gives one byte more than `most`."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(most + 1)
    except OSError as error:
        raise BadInput(f"{quoted('stdin' if path == '-' else path)} cannot be read: {error.strerror}.") from None
