"""The console's page that shows and edits an applied manifest, and the handler of every form that applies one."""

import asyncio
from functools import partial

from starlette.responses import Response

from rota.model.errors import Refused
from rota.model.words import listed
from rota.server.features.manifests.formats.files import Formats, difference, parse_type
from rota.server.features.manifests.service import Change, Resources
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()

_MOST_SHOWN = 10  # of changed lines, of resources or of warnings


@routes.get("/manifests/{type}/{name}")
async def manifest(request: PageRequest) -> Response:
    resources = request.core[Resources]
    (found,) = resources.get(request.principal, parse_type(request.http.path_params["type"]), request.name)
    return request.page(
        "manifest.html",
        header=found.header,
        text=await asyncio.to_thread(request.core[Formats].as_yaml, found),
        editable=resources.may_change(request.principal, found.header),
    )


@routes.post("/manifests")
async def apply(request: PageRequest) -> Response:
    """Apply what was typed, and say what became of each resource, as `rota apply` does."""
    resources, files = request.core[Resources], [("The manifest", request.form.exact("manifest").encode())]
    if "edits" in request.form and "manifest" not in request.form:  # such a form sends only a field that was changed
        return request.done(f"Nothing was edited, so {request.form['edits']} is unchanged.")
    manifests = await asyncio.to_thread(request.core[Formats].read, files)
    changes = await resources.apply(request.principal, manifests, lint=False, review=partial(_review, request))
    statuses = list(filter(None, (resources.status(each.after.header) for each in changes)))
    outcomes = listed((f"{each.after.header} ({each.outcome})" for each in changes), _MOST_SHOWN)
    summary = statuses[0].summary if len(changes) == len(statuses) == 1 else ""
    warnings = [text for each in changes for text in each.after.warnings] + [each.warning for each in statuses]
    if len(warnings := list(filter(None, warnings))) > _MOST_SHOWN:
        warnings[_MOST_SHOWN:] = [f"There are {len(warnings) - _MOST_SHOWN:,} more warnings."]
    return request.done(f"Applied {outcomes}. {summary}".strip(), warnings=warnings)


async def _review(request: PageRequest, changes: list[Change]) -> None:
    """Refuse an edit that collides with someone else's, and ask before replacing any resource but the one edited."""
    form, as_yaml = request.form, request.core[Formats].as_yaml
    replaced = {str(each.after.header): each for each in changes if each.outcome == "changed"}
    if (edited := replaced.pop(form["edits"], None)) and "was:manifest" in form:
        now = await asyncio.to_thread(as_yaml, edited.before)
        if theirs := await asyncio.to_thread(_changed_lines, form.exact("was:manifest"), now):
            raise Refused(
                "Nothing was applied, because these lines have changed since you opened it. "
                "Apply it again to replace them with yours.",
                details=theirs,
                saved={"manifest": now},
            )
    if replaced:
        before, after = next(iter(replaced.values()))
        lines = await asyncio.to_thread(lambda: _changed_lines(as_yaml(before), as_yaml(after)))
        request.confirm(f"This replaces the {listed(replaced)} that you have now:", "Replace it", lines)


def _changed_lines(before: str, after: str) -> str:
    lines = [line for line in difference(before, after).splitlines() if not line.startswith(" ")]
    return "\n".join([*lines[:_MOST_SHOWN], "…"] if lines[_MOST_SHOWN:] else lines)
