"""Fills templates. Every value is escaped, so people's names and words stay text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

import rota
from rota.console.wording import FILTERS, address

_templates = Environment(
    loader=PackageLoader("rota.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(FILTERS)
_templates.globals.update(version=rota.__version__, address=address)


def render(template: str, /, **values: object) -> str:
    return _templates.get_template(template).render(values)


def page(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    visit, theme = getattr(request.state, "visit", None), request.cookies.get("rota-theme", "")
    text = render(template, **{"visit": visit, "theme": theme, "notice": None, **values})
    return HTMLResponse(text.encode(errors="replace"), status)  # a file's name need not be UTF-8
