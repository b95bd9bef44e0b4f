"""Connect to each provider as its own tools would, and turn what obstore raises into errors that say what to do.

obstore has classes for only some failures, and reports the rest as a `GenericError` with a message. This is the only
module that reads those messages.
"""

import datetime
import errno
import importlib.util
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointError

SCHEMES = ("s3", "gs", "az")

_NO_LIMIT = datetime.timedelta(days=30)


def connect(scheme: str, bucket: str, silent_seconds: float) -> Any:
    """Make obstore's client. A request fails after `silent_seconds` without an answer, even if it is still sending."""
    packages = ["obstore", "botocore"] if scheme == "s3" else ["obstore"]
    if not all(importlib.util.find_spec(package) for package in packages):
        raise CheckpointError(f"{scheme}:// needs {' and '.join(packages)}. Install tensorkeep's `remote` extra.")
    from obstore import store

    silence = datetime.timedelta(seconds=silent_seconds)
    options: dict[str, Any] = {
        "client_options": {"timeout": _NO_LIMIT, "read_timeout": silence},
        # These few retries save a multipart upload from starting over. The caller does the longer waiting.
        "retry_config": {"max_retries": 3, "retry_timeout": silence},
    }
    if scheme == "gs":
        return store.GCSStore(bucket, **_with_allow_http(options, "GOOGLE_ALLOW_HTTP"))
    if scheme == "az":
        return store.AzureStore(bucket, **_with_allow_http(options, "AZURE_ALLOW_HTTP"))
    import botocore.exceptions

    try:
        return store.S3Store(bucket, **_s3_options(options))
    except botocore.exceptions.BotoCoreError as error:
        raise CheckpointError(
            f"Cannot use s3://{bucket}: {error}. Check AWS_PROFILE, or run `aws configure`."
        ) from None


def _with_allow_http(options: dict[str, Any], variable: str) -> dict[str, Any]:
    """Our client options replace all those that obstore reads from the environment, so this one is passed on."""
    if not os.environ.get(variable):
        return options
    return options | {"client_options": options["client_options"] | {"allow_http": os.environ[variable]}}


def _s3_options(options: dict[str, Any]) -> dict[str, Any]:
    """obstore reads no profile, so botocore finds the endpoint, region and credentials."""
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session()
    credentials = session.get_credentials()
    if credentials is None:
        raise botocore.exceptions.NoCredentialsError
    meta = session.create_client("s3").meta

    def provide() -> dict[str, Any]:
        # botocore renews credentials that have less than ten minutes left, so these are good for that long.
        # obstore asks again before the time that we give.
        current = credentials.get_frozen_credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=10),
        }

    provide()  # Credentials that cannot be fetched fail here, with botocore's own error.
    client = options["client_options"] | {"allow_http": meta.endpoint_url.startswith("http://")}
    if bundle := session.get_config_variable("ca_bundle"):
        client["root_certificate"] = Path(bundle).read_bytes()
    s3_options = options | {
        "client_options": client,
        "region": "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name,
        "credential_provider": provide,
        "disable_bulk_delete": True,  # A denied bulk delete is answered with status 200.
    }
    # obstore works out Amazon's public endpoints from the region.
    is_public_aws = meta.endpoint_url.endswith(".amazonaws.com") and "vpce" not in meta.endpoint_url
    if not is_public_aws:
        s3_options["endpoint"] = meta.endpoint_url
    return s3_options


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
