"""The README and the docs, and the commands in them."""

import re

from tests.support.packages import CHECKOUT

PAGES = {page.name: page.read_text() for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md")))}


def typed(text):
    """Each line of each block of commands, without its comment. One that asks first gets the --yes that it names."""
    for kind, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", text):
        for line in filter(None, block.replace("\\\n", "").splitlines()):
            if kind == "sh" or line.startswith("$ "):
                yield re.sub(r"\s+# .*", " --yes" * ("--yes in a script" in line), line.removeprefix("$ "))
