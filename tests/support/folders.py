"""Folders of small text files."""

import io

from rota.archive.packing import pack, walk


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def packed(folder):
    archive = io.BytesIO()
    pack(list(walk(str(folder))), archive)
    return archive.getvalue()
