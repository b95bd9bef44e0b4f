"""Turn what obstore raises into errors whose type says what to do next.

obstore has classes for only some failures, and reports the rest as a `GenericError` with a message. This is the only
module that reads those messages.
"""

import errno
import re
from typing import NamedTuple


class StoreError(OSError):
    """The base class of the failures of a request to an object store."""


class MissingBucketError(StoreError):
    """The bucket does not exist."""


class DeniedError(StoreError):
    """The store did not accept the credentials. Newer ones may work."""


class RefusedError(StoreError):
    """The request is wrong, so sending it again would not help."""


class TransientError(StoreError):
    """The request failed in a way that may pass, such as a lost connection or an overloaded server."""


# obstore's message names the user's path, then the request, and then what came of it. The path cannot pass for the
# request, because the request's URL holds `//`, which obstore allows in no path.
_REQUEST = re.compile(r"Error performing (?P<method>[A-Z]+) https?://\S+ in .*? - (?P<outcome>(?s:.*))")
_STATUS = re.compile(r"Server returned non-2xx status code: (\d{3})")
_REDIRECT = re.compile(r"Received redirect|HTTP error: error following redirect")
_NOT_SENT = "HTTP error: builder error"
_CODE = re.compile(r"<Code>(\w+)</Code>")
_DEBUG_DUMP = "\n\nDebug source:"

_MISSING_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_TRANSIENT_CLIENT_STATUSES = (408, 409, 429)  # a timeout, a competing request, and too many requests


class _Response(NamedTuple):
    """What the store answered. A field has its default if the message does not say, as when no answer came."""

    method: str = ""
    status: int = 0
    code: str = ""
    """The provider's name for the error, such as `NoSuchKey`."""
    is_bad_redirect: bool = False
    was_sent: bool = True
    """False if the client itself refused the request, as it does with plain HTTP."""


def typed_error(error: Exception, bucket: str) -> OSError | EOFError:
    """The error to raise in place of one from obstore. Its message holds no credentials.

    It is a `StoreError`, except that a missing object is a `FileNotFoundError` and a read past the end is an
    `EOFError`, as they are for every `Storage`.
    """
    from obstore import exceptions

    response = _parse_response(str(error))
    cause = safe_cause(error)
    if response.code in _MISSING_BUCKET_CODES:
        return MissingBucketError(f"the bucket {bucket} does not exist. Create it, or check its name and the endpoint")
    if not response.was_sent:
        return RefusedError(
            f"{cause}. Check the endpoint. One that begins with http:// needs AZURE_ALLOW_HTTP=true or "
            "GOOGLE_ALLOW_HTTP=true"
        )
    if isinstance(error, (FileNotFoundError, exceptions.NotFoundError)):
        if response.code == "NoSuchUpload":  # The store has dropped a multipart upload, which can start over.
            return TransientError(cause)
        return FileNotFoundError(errno.ENOENT, "no such object in the bucket")
    if response.status == 416 or response.code == "InvalidRange":
        return EOFError(cause)
    if isinstance(error, (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)) or _is_denial(response):
        return DeniedError(cause)
    if isinstance(error, (OSError, exceptions.GenericError)) and not _is_refusal(response):
        return TransientError(cause)
    return RefusedError(f"{cause}. Check the URL, the region and the endpoint")


def safe_cause(error: Exception) -> str:
    """A short cause to show. A server's answer can repeat the key and the session token, and a URL a signature."""
    text = str(error)
    if code := _CODE.search(text):
        return code[1]
    before_body = text.partition("\n")[0].partition("<")[0]
    without_queries = re.sub(r"\?\S*", "", before_body)
    return without_queries.strip(" :")[-300:]


def _parse_response(message: str) -> _Response:
    request = _REQUEST.search(message.partition(_DEBUG_DUMP)[0])
    if request is None:
        return _Response()
    outcome = request["outcome"]
    status = _STATUS.match(outcome)
    # The body is XML, in which the server has escaped any `<` of the user's path.
    code = _CODE.search(outcome)
    return _Response(
        method=request["method"],
        status=int(status[1]) if status else 0,
        code=code[1] if code else "",
        is_bad_redirect=bool(_REDIRECT.match(outcome)),
        was_sent=not outcome.startswith(_NOT_SENT),
    )


def _is_denial(response: _Response) -> bool:
    if response.status in (401, 403) or response.code == "InvalidToken" or "Expired" in response.code:
        return True
    # S3 answers an expired token with 400, and an answer to HEAD has no body to say so.
    return response.method == "HEAD" and response.status == 400


def _is_refusal(response: _Response) -> bool:
    if response.is_bad_redirect:
        return True
    return 400 <= response.status < 500 and response.status not in _TRANSIENT_CLIENT_STATUSES
