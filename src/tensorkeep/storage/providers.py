"""Connect to each provider as its own tools would."""

import datetime
import importlib.util
import os
from pathlib import Path
from typing import Any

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
