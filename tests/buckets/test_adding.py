import json

import pytest

from rota import Client
from rota.model.errors import BadInput
from rota.model.storage.buckets import Location, Provider, checked_credentials, credentials_in, inner_path
from tests.support.console import ConsoleClient
from tests.support.minio import ACCESS_KEY, CREDENTIALS, SECRET_KEY, give_rclone

KEYS = {"access_key_id": "AKIA1", "secret_access_key": "a/b+c"}


def test_an_admin_pastes_a_key_into_the_console(lab, minio):
    stored, me = minio.new_bucket(), ConsoleClient.of(lab)
    stored["hello.txt"] = b"hello"
    give_rclone(lab.home)
    pasted = f"Access key ID,Secret access key\r\n{ACCESS_KEY},{SECRET_KEY}"
    form = {"name": "data", "url": f" s3://{stored.name} ", "endpoint": minio.endpoint, "back": "/storage"}
    assert "Nothing was added" in me.send_form("/buckets/add", form | {"credentials": f"{pasted}x"}).text
    assert "AWS_ACCESS_KEY_ID=VALUE" in me.send_form("/buckets/add", form | {"credentials": SECRET_KEY}).text
    page = me.do("/buckets/add", form | {"credentials": pasted})
    assert "Bucket data is added" in page
    assert SECRET_KEY not in page
    assert "hello.txt" in lab("files", "data:").stdout
    assert "data Read-only" in me.do("/buckets/change", {"name": "data", "read_only": "on", "back": "/storage"})
    assert "hello.txt" in lab("files", "data:").stdout


def test_a_bucket_is_tried_before_it_is_added_and_its_key_is_never_shown(lab, minio):
    stored = minio.new_bucket().add_to(lab, "data", prefix="a/b")
    where = "--endpoint", minio.endpoint
    wrong = CREDENTIALS | {"AWS_SECRET_ACCESS_KEY": "mistyped"}
    assert (
        "SignatureDoesNotMatch" in lab("bucket", "add", "b2", f"s3://{stored.name}", *where, env=wrong, status=3).stderr
    )
    assert "no s3://absent" in lab("bucket", "add", "b2", "s3://absent", *where, env=CREDENTIALS, status=3).stderr
    assert "--replace" in lab("bucket", "add", "data", "s3://absent", *where, env=CREDENTIALS, status=3).stderr

    (listed,) = lab.json("bucket", "list")
    assert listed["url"] == f"s3://{stored.name}/a/b"
    assert SECRET_KEY not in json.dumps([listed, lab.json("audit")])
    assert not [path for path in lab.home.glob("rota.db*") if SECRET_KEY.encode() in path.read_bytes()]

    run = lab.submit("--hold", "--bucket", "data:/data", "--", "true")
    assert f"run {run}" in lab("bucket", "remove", "data", status=3).stderr
    lab("cancel", run)
    lab("bucket", "remove", "data")
    assert lab.json("bucket", "list") == []


@pytest.mark.parametrize(
    "text",
    [
        "[default]\naws_access_key_id = AKIA1\naws_secret_access_key = a/b+c  \nregion = eu-west-1\n",
        "# keys\nexport AWS_ACCESS_KEY_ID='AKIA1'\nexport AWS_SECRET_ACCESS_KEY=\"a/b+c\" # new\n",
        '$Env:AWS_ACCESS_KEY_ID="AKIA1"\n$Env:AWS_SECRET_ACCESS_KEY="a/b+c"',
        "Access key ID,Secret access key\nAKIA1,a/b+c\n",
        "sep=;\nUser name;Access key ID;Secret access key\n\nlab;AKIA1;a/b+c\n",
        '{"url": "x", "accessKey": "AKIA1", "secretKey": "a\\/b+c"}',
        '{"AccessKey": {"AccessKeyId": "AKIA1", "SecretAccessKey": "a/b+c"}}',
    ],
    ids=["profile", "shell", "powershell", "console", "spreadsheet", "minio", "iam"],
)
def test_credentials_are_read_as_providers_give_them(text):
    assert credentials_in(Provider.S3, text, "it") == KEYS


def test_an_azure_connection_string_is_read():
    text = "DefaultEndpointsProtocol=https;AccountName=lab;AccountKey=a2V5==;EndpointSuffix=core.windows.net"
    assert credentials_in(Provider.AZURE, text, "it") == {"account": "lab", "key": "a2V5=="}


def test_a_file_with_two_profiles_is_refused():
    with pytest.raises(BadInput, match="more than one access_key_id"):
        credentials_in(Provider.S3, "[a]\naws_access_key_id=1\n[b]\naws_access_key_id=2", "it")


@pytest.mark.parametrize("given", [KEYS | {"env_auth": "true"}, KEYS | {"access_key_id": "x\ntype = local"}])
def test_credentials_cannot_carry_other_settings(given):
    with pytest.raises(BadInput):
        checked_credentials(Provider.S3, given)


@pytest.mark.parametrize(
    "url", ["data", "https://host/data", "s3://", "s3://../x", "s3://data/../other", "s3://a:b@c/d"]
)
def test_a_url_names_one_place_in_one_bucket(url):
    with pytest.raises(BadInput):
        Location.parse(url)


@pytest.mark.parametrize("path", ["..", "a/../../b", "a\nb", "x" * 1025], ids=["up", "through", "newline", "long"])
def test_a_path_cannot_leave_its_store(path):
    with pytest.raises(BadInput):
        inner_path(path)


def options_of(admin):
    (bucket,) = admin.json("bucket", "list")
    return bucket


def test_a_new_key_keeps_every_option_that_is_not_given_again(shared, minio):
    shared("team", "add", "vision")
    options = "--team=vision", "--user", shared.bob.name, "--read-only", "--copy", "--expose-key", "--region=us-east-1"
    url = f"s3://{minio.new_bucket().add_to(shared, 'data', *options).name}"
    before = options_of(shared)
    shared("bucket", "add", "data", url, "--replace", env=CREDENTIALS)
    assert options_of(shared) == before
    key = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    with Client(home=shared.home) as client:
        client.add_bucket("data", url, credentials=key, replace=True)
    assert options_of(shared) == before
    assert "not open to you" in shared.carol("files", "data:", status=5).stderr


def test_each_option_is_lifted_only_on_purpose(shared, minio):
    options = "--user", shared.bob.name, "--read-only", "--copy", "--expose-key"
    change = "bucket", "add", "data", f"s3://{minio.new_bucket().add_to(shared, 'data', *options).name}", "--replace"
    before = options_of(shared)
    shared(*change, "--user", "", env=CREDENTIALS, status=2)
    with Client(home=shared.home) as client, pytest.raises(BadInput, match="--everyone"):
        client.add_bucket("data", change[3], replace=True, users=[])
    shared(*change, "--everyone", "--writable", "--no-copy", "--no-expose-key", env=CREDENTIALS)
    assert options_of(shared) == before | {"users": [], "read_only": False, "copied": False, "key_exposed": False}
