"""Email and webhooks."""

import pytest

from rota.model.errors import BadInput, Refused
from rota.server.features.notifications.channels import checked_url, require_allowed
from tests.support.lab import FOUR_GPUS, until

ADA = "ada@example.org"


@pytest.fixture
def lab(mailbox, chat, lab):
    section = f'smtp = "127.0.0.1:{mailbox.port}"\nsecurity = "none"\nsender = "rota@example.org"\n'
    return lab.configure(f'{FOUR_GPUS}[notifications]\n{section}webhooks = ["{chat.url}/hooks"]\n')


def test_a_person_hears_of_starts_and_ends_and_names_stay_text(lab, mailbox, chat):
    assert "no address" in lab("notify", "test", status=3).stderr
    shown = lab.json("notify", "set", "--email", ADA, "--webhook", f"{chat.url}/hooks/s3cret", "--on", "Start, END")
    assert shown == {"email": ADA, "webhook": f"{chat.url}/...", "events": ["start", "end"]} == lab.json("notify")
    assert "s3cret" not in lab("audit").stdout

    name = "<!channel> @all =?utf-8?q?=0ABcc:_x?= é"
    run = lab.finish(lab.submit("--name", name, "--", "false"))["id"]
    until(lambda: len(mailbox.letters) == len(chat.posts) == 2)
    said = f"[Rota] Run {run} ({name.replace('=?', '= ?')})"
    assert mailbox.subjects(ADA) == [f"{said} has ended: failed", f"{said} has started"]
    assert all(f"rota logs {run}" in letter.get_content() for _, letter in mailbox.letters)
    assert all(
        path == "/hooks/s3cret" and "&lt;!channel&gt;" in text and "@all" not in text for path, text in chat.posts
    )

    chat.statuses.append(302)
    assert "status 302" in lab("notify", "test", status=1).stderr
    assert "status 302" in lab("doctor", status=None).stdout
    assert len(chat.posts) == 3
    assert "only to" in lab("notify", "set", "--webhook", f"{chat.url}/admin", status=3).stderr
    assert "A job cannot" in lab("run", "--", "rota", "notify", "set", "--on", "none", status=5).stderr


def test_mail_type_chooses_the_events_and_an_array_is_told_of_once(lab, mailbox):
    def sbatch(*options):
        return lab("sbatch", "--parsable", "--wait", "-J", "x", *options, status=None)

    assert "nothing can reach you" in sbatch("--mail-type=END", "--mail-user=<your email>", "--wrap", "true").stderr
    sbatch("--mail-type=FAIL", f"--mail-user={ADA}", "--wrap", "true")
    failed = sbatch("--mail-type=fail,TIME_LIMIT_80", f"--mail-user={ADA}", "--wrap", "false")
    assert "TIME_LIMIT_80" in failed.stderr
    array = sbatch("--mail-type=ALL", f"--mail-user={ADA}", "--array=0-3", "--wrap", "true")
    assert "mail" not in array.stderr
    told = [(failed, "has ended: failed"), (array, "has ended: completed"), (array, "has started")]
    until(lambda: len(mailbox.letters) >= 3)
    assert mailbox.subjects(ADA) == [f"[Rota] Run {done.stdout.strip()} (x) {what}" for done, what in told]


def test_low_credit_is_told_once_and_so_is_the_stop_that_it_brings(lab, mailbox):
    lab("notify", "set", "--email", ADA)
    lab("pool", "set", "local", "price.gpu=3600")
    lab("credits", "grant", "--user", lab.json("server", "status")["user"], "1")
    run = lab.submit("--gpus", "1", "--name", "x", "--", "sleep", "100")
    assert lab.finish(run)["state"] == "out_of_credits"
    until(lambda: len(mailbox.letters) >= 2)
    stopped, low = mailbox.subjects(ADA)
    assert (stopped, low[-15:]) == (f"[Rota] Run {run} (x) will be stopped", "are running low")


@pytest.mark.parametrize(
    "tail",
    [
        ".evil.test/hooks/a",
        "@evil.test/hooks/a",
        ":8443/hooks/a",
        "/hooks2",
        "/hooks/../a",
        "/hooks/%2e%2e/a",
        "/hooks/a\r\nb",
    ],
)
def test_a_webhook_cannot_stray_from_what_an_admin_allowed(tail):
    allowed = [checked_url("https://Chat.example.org/hooks")]
    require_allowed(checked_url(" https://chat.example.org/hooks/a?b=c "), allowed)
    with pytest.raises((BadInput, Refused)):
        require_allowed(checked_url(f"https://chat.example.org{tail}"), allowed)
