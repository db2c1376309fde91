"""Fills templates. Every value is escaped, so people's names and words stay text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from rota.console.wording import FILTERS, address
from rota.control.directory import Directory

COLOURS = 8


class Templates:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._environment = Environment(
            loader=PackageLoader("rota.console"),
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
