"""Fills templates. Every value is escaped, so people's names and words stay text.

A form is sent by the page's script where it can be, so that a refusal loses nothing that was typed.
"""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from rota.server.http.console.wording import FILTERS, address
from rota.server.people.directory import Directory

SESSION_HEADER = "rota-session"


def by_script(request: Request) -> bool:
    return "rota-script" in request.headers


def is_refresh(request: Request) -> bool:
    """Nobody has asked for it: an open page is keeping itself current."""
    return request.headers.get("rota-script") == "refresh"


def go_to(request: Request, address: str) -> Response:
    if by_script(request) or SESSION_HEADER in request.headers:
        return JSONResponse({"location": address})
    return RedirectResponse(address, 303)


COLOURS = 8


class Templates:
    def __init__(self, directory: Directory, folders: Sequence[Path]) -> None:
        self._directory = directory
        self._environment = Environment(
            loader=FileSystemLoader(list(dict.fromkeys(folders))),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._environment.filters.update(FILTERS, colour=self.colour)
        self._environment.globals.update(address=address)

    def render(self, template: str, /, **values: object) -> str:
        return self._environment.get_template(template).render(values)

    def colour(self, name: str) -> int:
        """A person has the same on every page, and in a small lab nobody else has it."""
        person = self._directory.find(name)
        return ((person.id if person else 0) - 1) % COLOURS


def page(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    visit, theme = getattr(request.state, "visit", None), request.cookies.get("rota-theme", "")
    templates: Templates = request.app.state.site.templates
    text = templates.render(template, **{"visit": visit, "theme": theme, "notice": None, **values})
    return HTMLResponse(text.encode(errors="replace"), status)  # a file's name need not be UTF-8
