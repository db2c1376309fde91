"""Decodes text files, whichever encoding and line ends an editor saved them with."""

import codecs


def decode(data: bytes) -> str:
    """Return text with no byte order mark and with Unix line ends. Bytes that are not UTF-8 are kept as they are."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    # A file with plain newlines may hold carriage returns on purpose, but not before those newlines.
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
