"""Showing a source's URL without its secrets."""

import os
import re

HIDDEN = "***"

_SCHEME = re.compile(r"\s*[A-Za-z][\w+.-]+(:/+|:?[/\\]{2})")
_CREDENTIALS_OR_QUERY = re.compile(r":.*@|[?&].*=", re.DOTALL)


def hide_secrets(location: str | int) -> str:
    """Replace the credentials and every parameter's value in a URL, even a mistyped one, by ***.

    A path is returned as it is.
    """
    text = str(location)
    scheme = _SCHEME.match(text)
    if os.path.exists(text) or not (scheme or _CREDENTIALS_OR_QUERY.search(text)):
        return text
    prefix = scheme[0] if scheme else ""
    credentials, at, address = text.removeprefix(prefix).rpartition("@")
    if re.search(r"[?#=]", credentials):  # The @ may as well be in a value, so neither side of it is safe.
        return prefix + HIDDEN
    # Some cameras take their parameters in the path, as in /user=me_password=x.
    path, separator, parameters = re.split(r"([?#=]|$)", address, maxsplit=1)
    if separator:
        first, *others = parameters.split("&")
        hidden = [_hide_value(first) if separator == "?" else HIDDEN, *map(_hide_value, others)]
        path += separator + "&".join(hidden)
    return prefix + (HIDDEN + at if at else "") + path


def _hide_value(parameter: str) -> str:
    """Hide what follows `name=`, or all of a parameter that has no name, such as a bare token."""
    name = re.match(r"[\w.-]+=(?=[^=])", parameter)
    return (name[0] if name else "") + HIDDEN
