"""Email and webhooks."""

import pytest

from rota.model.errors import BadInput, Refused
from rota.model.notifications import Message
from rota.server.features.notifications.channels import Undelivered, checked_url, post, require_allowed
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


@pytest.mark.parametrize(
    "path",
    [
        "/workflows/0a1b/triggers/manual/paths/invoke?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sig=a-_b",
        "/powerautomate/automations/direct/workflows/0a1b/triggers/manual/paths/invoke/?api-version=1&sig=a",
        "/webhookb2/0a-1b@2c-3d/IncomingWebhook/4e/5f",
    ],
    ids=["logic-apps", "power-automate", "connector"],
)
def test_teams_gets_a_card_whose_text_is_not_markdown(chat, path):
    post(checked_url(chat.url + path), Message("Run 1 ([a](b)) has ended", "It failed.\n\nSee its log."))
    ((target, message),) = chat.posts
    (attachment,) = message["attachments"]
    assert (target, message["type"]) == (path, "message")
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["type"] == "AdaptiveCard"
    texts = [run["text"] for block in attachment["content"]["body"] for run in block["inlines"]]
    assert texts == ["Run 1 ([a](b)) has ended", "It failed.", "See its log."]


@pytest.mark.parametrize(
    ("answer", "cause", "permanent"),
    [
        ("Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error 429", "429", False),
        ("Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error 403", "403", True),
        ('{"ok": false, "error": "no_service"}', "did not post", True),
        ("\n<!DOCTYPE html><title>Sign in</title>", "not a webhook", True),
    ],
)
def test_a_failure_that_comes_with_status_200_is_a_failure(chat, answer, cause, permanent):
    chat.answer = answer
    with pytest.raises(Undelivered, match=cause) as failure:
        post(f"{chat.url}/hooks/a", Message("a", "b"))
    assert failure.value.permanent == permanent


def test_a_test_says_that_a_workflow_confirms_nothing(lab, chat):
    lab("notify", "set", "--webhook", f"{chat.url}/hooks/0a1b/triggers/manual/paths/invoke?sig=a")
    chat.statuses, chat.answer = [202], ""
    assert "does not say whether it posted" in lab("notify", "test").stderr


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
