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
    """Return whether the page's script sent the request, and not the browser itself."""
    return "rota-script" in request.headers


def is_refresh(request: Request) -> bool:
    """Return whether the request is an open page's automatic refresh."""
    return request.headers.get("rota-script") == "refresh"


def go_to(request: Request, address: str) -> Response:
    """Redirect the caller. The page's script is given the address as JSON."""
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
        """Return a user's colour. It is the same on every page, and in a small lab nobody else has it."""
        person = self._directory.find(name)
        return ((person.id if person else 0) - 1) % COLOURS


def page(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    page_request, theme = getattr(request.state, "page_request", None), request.cookies.get("rota-theme", "")
    templates: Templates = request.app.state.console.templates
    text = templates.render(template, **{"request": page_request, "theme": theme, "notice": None, **values})
    return HTMLResponse(text.encode(errors="replace"), status)  # a file's name need not be UTF-8
