"""`rota cp` and `rota files`."""

import os
import socket
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil
import pytest

from rota import Client
from rota.client.files import Place, below
from rota.model.errors import RotaError
from tests.support.lab import until
from tests.support.minio import ACCESS_KEY, SECRET_KEY, give_rclone

TREE = {"a b.txt": b"text", "deep/[é]*.bin": os.urandom(3 << 20), "deep/-empty": b""}


def tree_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("store", ["data", "workspace"])
def test_a_folder_goes_up_and_comes_back(lab, minio, store):
    stored = minio.new_bucket().add_to(lab, prefix="lab")
    stored["outside"] = b"private"
    for name, data in TREE.items():
        (lab.folder / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.folder / "tree" / name).write_bytes(data)
    assert "3 files, 3M" in lab("cp", "tree", f"{store}:sets/").stderr
    listed = {each["path"]: each["size"] for each in lab.json("files", f"{store}:sets/tree", "-r")}
    assert listed == {"deep": None} | {name: len(data) for name, data in TREE.items()}
    if store == "data":
        assert stored.contents() == {"outside": b"private"} | {f"lab/sets/tree/{name}": TREE[name] for name in TREE}
    else:
        assert lab("run", "--", "cat", "/workspace/sets/tree/a b.txt").stdout == "text"

    lab("cp", f"{store}:sets/tree", "back")
    assert tree_in(lab.folder / "back") == TREE
    assert lab("cp", f"{store}:sets/tree/a b.txt", "-").stdout == "text"
    assert "no wildcards" in lab("cp", f"{store}:sets/*.txt", ".", status=4).stderr
    (lab.folder / "back/a b.txt").rename(lab.folder / "deep")
    (lab.folder / "extra").touch()
    assert "is a file, so a folder" in lab("cp", "back", f"{store}:sets/tree/a b.txt", status=2).stderr
    assert "is a folder, so a file" in lab("cp", "extra", "deep", f"{store}:sets/tree", status=2).stderr
    assert [each["path"] for each in lab.json("files", f"{store}/sets/tree")] == ["a b.txt", "deep"]
    assert "nothing" in lab("cp", f"{store}:nothing", ".", status=4).stderr
    lab("cp", f"{store}:../outside", ".", status=2)
    lab("files", "remove", f"{store}:sets", status=2)
    lab("files", "remove", "-r", f"{store}:sets")
    assert lab.json("files", store) == []


def test_removing_a_folder_takes_its_markers_and_leaves_its_history(lab, minio):
    stored = minio.new_bucket().add_to(lab)
    minio.client.put_bucket_versioning(Bucket=stored.name, VersioningConfiguration={"Status": "Enabled"})
    for key in ("sets/", "sets/empty/", "sets/unmarked/file", "sets2"):
        stored[key] = b""
    lab("files", "remove", "-r", "data:sets")
    assert [each["Key"] for each in minio.client.list_objects_v2(Bucket=stored.name)["Contents"]] == ["sets2"]
    versions = minio.client.list_object_versions(Bucket=stored.name)["Versions"]
    assert "sets/unmarked/file" in [each["Key"] for each in versions]


@pytest.mark.parametrize("store", ["data", "workspace"])
def test_an_upload_that_is_cut_short_leaves_the_old_file(lab, minio, store):
    minio.new_bucket().add_to(lab)
    (lab.folder / "file").write_text("old")
    lab("cp", "file", f"{store}:")
    url, token = urlsplit(lab.json("server", "status")["url"]), lab("token", "create").stdout.strip()
    server = psutil.Process(lab.pid)
    before = set(server.children())
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"PUT /v1/files/{store}/content?path=file HTTP/1.1\r\nHost: {url.netloc}\r\n"
        connection.sendall(f"{head}Authorization: Bearer {token}\r\nContent-Length: {1 << 30}\r\n\r\n".encode())
        connection.sendall(bytes(20 << 20))
        until(lambda: set(server.children()) - before)
    until(lambda: set(server.children()) <= before)
    assert [(each["path"], each["size"]) for each in lab.json("files", store)] == [("file", 3)]


def test_a_store_is_reached_as_its_user_and_no_link_leads_out_of_it(shared, minio):
    alice, bob = shared.alice, shared.bob
    minio.new_bucket().add_to(shared, "hers", "--user", alice.name, "--read-only")
    shared("team", "add", "vision")
    (bob.folder / "file").write_text("his")
    bob("files", "hers", status=5)
    bob("files", "team", "--team", "vision", status=5)
    alice("cp", "/etc/passwd", "hers:", status=5)

    bob("cp", "file", "workspace:")
    assert (
        bob("run", "--", "sh", "-c", "ln -s /etc /workspace/out; stat -c %U /workspace/file").stdout == f"{bob.name}\n"
    )
    assert "leads out" in bob("cp", "workspace:out/passwd", ".", status=5).stderr
    assert [each["path"] for each in bob.json("files", "-r")] == ["file"]
    assert alice.json("files") == []


def test_the_sdk_has_buckets_files_and_secrets(lab, minio):
    stored, keys = minio.new_bucket(), {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    give_rclone(lab.home)
    (lab.folder / "file").write_text("text")
    with Client(home=lab.home) as client:
        added = client.add_bucket("data", f"s3://{stored.name}", endpoint=minio.endpoint, credentials=keys)
        assert client.buckets() == [added]
        client.copy(lab.folder / "file", "data:sets/")
        assert [(each.path, each.size) for each in client.files("data:sets")] == [("file", 4)]
        client.copy("data:sets/file", lab.folder / "back")
        client.remove_files("data:sets", recursive=True)
        client.remove_bucket("data")
        assert ((lab.folder / "back").read_text(), stored.contents(), client.buckets()) == ("text", {}, [])

        assert [client.set_secret("KEY", " exact ")] == client.secrets()
        assert b"".join(client.logs(client.wait(client.submit(["printenv", "KEY"], secrets=["KEY"])))) == b" exact \n"
        client.remove_secret("KEY")
        assert client.secrets() == []


def test_a_name_from_a_store_stays_in_the_folder_that_it_is_fetched_to():
    assert below("here", "a/b") == "here/a/b"
    for name in ("../up", "/etc/passwd", "a//b"):
        with pytest.raises(RotaError):
            below("here", name)


def test_a_path_of_this_machine_is_not_taken_for_a_store():
    assert [Place.parse(text) for text in ("C:\\data", "./a:b", "file")] == [None] * 3
    assert Place.parse("data:/a//b/") == Place("data", "a/b")


def test_a_file_with_an_absurd_time_does_not_spoil_its_folders_listing(lab):
    with TemporaryDirectory(dir="/dev/shm") as folder:  # ext4 cannot hold such a time
        lab("workspace", "set", "--user", lab.json("user", "list")[0]["name"], folder)
        (path := Path(folder, "odd")).touch()
        os.utime(path, (0, 10**12))
        assert [(each["path"], each["modified_at"]) for each in lab.json("files")] == [("odd", None)]
