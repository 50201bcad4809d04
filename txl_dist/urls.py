"""Keeps the credentials in a URL, which are its login and its query, out of files and messages."""

import re

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]*://"
_AZURE_CONTAINER = r"[a-z0-9-]+@[a-z0-9]+\.(?:dfs|blob)\.core\."  # which only looks like a login
_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\da-fA-F:]+\])(?::\d+)?"
# What comes before an @ that ends no login: a host and a path up to the name of a query's value.
_ONLY_IN_THE_QUERY = rf"(?:[^/?#]*@)?(?:{_HOST}|[\w-]+(?::\d+)?)/[^?@]*\?[\w.-]+="

_secrets: set[str] = set()


def is_url(text: str) -> bool:
    return "://" in text


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def is_ambiguous(url: str) -> bool:
    """Whether an @ could end a login that holds one of / ? #, or could belong to the path."""
    rest = url.partition("://")[2]
    authority = re.split("[/?#]", rest)[0]
    may_be_login = is_http(url) or ":" in authority or "@" in authority
    is_clear = re.fullmatch(_HOST, authority) or re.match(_ONLY_IN_THE_QUERY, rest)
    return may_be_login and "@" in rest[len(authority) :] and not is_clear


def _credentials(url: str) -> tuple[str, str]:
    """The login with its @, and the query with its ?. Of an ambiguous URL, all is the login."""
    rest = url.partition("://")[2]
    if is_ambiguous(url):
        return rest, ""
    authority = re.split("[/?#]", rest)[0]
    login = "" if re.match(_AZURE_CONTAINER, rest) else authority[: authority.rfind("@") + 1]
    return login, "".join(rest[len(login) :].partition("?")[1:])


def public_url(location: str) -> str:
    """A URL without its credentials. A path stays as it is."""
    scheme, mark, rest = location.partition("://")
    login, query = _credentials(location)
    return scheme + mark + rest.removeprefix(login).removesuffix(query)


def hide(text: str) -> None:
    """Notes the credentials of any URLs that a user gave in `text`, for `without_credentials`.

    No pattern could find them later, since a password may hold spaces and punctuation.
    """
    starts = [scheme.start() for scheme in re.finditer(_SCHEME, text)]
    for url in (text[start:] for start in starts):
        _secrets.update(secret for secret in _credentials(url) if len(secret) > 1)


def without_credentials(text: str) -> str:
    """A message without the credentials that `hide` has seen, or those of any URL in it."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "").replace(repr(secret)[1:-1], "")
    return re.sub(rf"{_SCHEME}\S*?(?=[.,:;)'\"]*(?:\s|$))", lambda url: public_url(url[0]), text)
