"""The text of the README and the docs, and the shell commands in their code blocks."""

import re

from tests.support.packages import CHECKOUT

PAGES = {
    str(page.relative_to(CHECKOUT)): page.read_text()
    for page in (CHECKOUT / "README.md", CHECKOUT / "SECURITY.md", *sorted(CHECKOUT.glob("docs/**/*.md")))
}


def commands_in(text):
    """Yield each command of each shell block, without its comment.

    A command whose comment says "--yes in a script" gets that option, so that it does not prompt.
    """
    for kind, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", text):
        for line in filter(None, block.replace("\\\n", "").splitlines()):
            if kind == "sh" or line.startswith("$ "):
                option = " --yes" if "--yes in a script" in line else ""
                yield re.sub(r"\s+# .*", option, line.removeprefix("$ "))
