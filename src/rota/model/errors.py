"""The errors that reach a person. Each kind has one exit status and one HTTP status."""


class RotaError(Exception):
    """Something went wrong, and the message says what in a line or two."""

    code = "error"
    exit_status = 1
    http_status = 500

    def __init__(self, message: str, **facts: object) -> None:
        """Make an error with a message for people, and `facts` that travel beside it for programs."""
        super().__init__(message)
        self.facts = facts


class BadInput(RotaError):
    code = "bad_input"
    exit_status = 2
    http_status = 400


class TooLarge(BadInput):
    code = "too_large"
    http_status = 413


class BadOption(BadInput):
    """An option is unknown or wrongly written. Slurm's commands give this an exit status of its own."""

    code = "bad_option"


class Refused(RotaError):
    """The request is well formed, but against a limit, or impossible as things stand."""

    code = "refused"
    exit_status = 3
    http_status = 409


class NeedsFolder(Refused):
    """The server needs a submit folder to be uploaded. The fact `jobs` has those jobs' positions in the batch."""

    code = "needs_folder"


class Unconfirmed(Refused):
    """The action would replace or remove something, and needs a yes first. The fact `verb` names it, as on a button."""

    code = "unconfirmed"


class NotFound(RotaError):
    code = "not_found"
    exit_status = 4
    http_status = 404


class NotAllowed(RotaError):
    code = "not_allowed"
    exit_status = 5
    http_status = 403


class Unauthenticated(NotAllowed):
    code = "unauthenticated"
    http_status = 401


class Unavailable(RotaError):
    """Something that the call needs is down or full. The same call may work later."""

    code = "unavailable"
    http_status = 503


class Busy(Unavailable):
    """The caller has too much under way. Nothing was done, so any call may be sent again."""

    code = "busy"
    http_status = 429


_GENERAL = (RotaError, BadInput, Refused, NotFound, NotAllowed, Unavailable)
BY_CODE = {
    kind.code: kind for kind in (*_GENERAL, TooLarge, BadOption, NeedsFolder, Unconfirmed, Unauthenticated, Busy)
}


def quoted(text: str) -> str:
    """Quote someone's text for a message, on one line and cut to 60 characters."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
