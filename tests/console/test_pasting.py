"""What is pasted into the console is stored as the command would store it."""

import pytest

from tests.support.console import ConsoleClient, link_for, signed_in

KEY = "-----BEGIN KEY-----\nabc\n-----END KEY-----\n"


def stored(lab):
    return lab("run", "--secret", "A", "--secret", "B", "--", "sh", "-c", 'printf "%s|%s" "$A" "$B"').stdout.split("|")


def test_a_private_key_keeps_its_last_newline(browser, lab):
    lab("secret", "set", "A", stdin=KEY)
    with signed_in(browser, link_for(lab)) as page:
        page.goto("/account")
        page.locator("[data-opens*=secret]").first.click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_label("Name").fill("B")
        dialog.get_by_label("Value").fill(KEY)
        dialog.locator("button.primary").click()
        page.get_by_text("B is set").wait_for()
    assert stored(lab) == [KEY, KEY]


@pytest.mark.parametrize(("pasted", "value"), [(" hf_abc \r\n\r\n", "hf_abc"), (KEY.replace("\n", "\r\n"), KEY)])
def test_a_line_loses_the_space_around_it_and_no_value_keeps_carriage_returns(lab, pasted, value):
    lab("secret", "set", "A", stdin=pasted)
    ConsoleClient.of(lab).do("/account/secrets", {"name": "B", "value": pasted})
    assert stored(lab) == [value, value]
