"""Connect to each provider as its own tools would."""

import datetime
import importlib.util
from typing import Any

from tensorkeep.errors import CheckpointError

SCHEMES = ("s3", "gs", "az")


def connect(scheme: str, bucket: str, request_seconds: float) -> Any:
    if not all(map(importlib.util.find_spec, ["obstore", *["botocore"] * (scheme == "s3")])):
        raise CheckpointError(f"{scheme}:// needs obstore and botocore. Install tensorkeep's `remote` extra.")
    from obstore import store

    options: dict[str, Any] = {
        "client_options": {"timeout": datetime.timedelta(seconds=request_seconds)},
        # These few retries save a multipart upload from starting over; the deadline is the caller's.
        "retry_config": {"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=request_seconds)},
    }
    if scheme != "s3":
        return (store.GCSStore if scheme == "gs" else store.AzureStore)(bucket, **options)
    import botocore.exceptions

    try:
        return store.S3Store(bucket, **_s3_options(options))
    except botocore.exceptions.BotoCoreError as error:
        raise CheckpointError(
            f"Cannot use s3://{bucket}: {error}. Check AWS_PROFILE, or run `aws configure`."
        ) from None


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
        # botocore renews what has less than this left, and obstore asks again before the time that we give.
        current, expiry = credentials.get_frozen_credentials(), datetime.timedelta(minutes=10)
        keys = {"access_key_id": current.access_key, "secret_access_key": current.secret_key, "token": current.token}
        return keys | {"expires_at": datetime.datetime.now(datetime.timezone.utc) + expiry}

    provide()
    options["client_options"]["allow_http"] = meta.endpoint_url.startswith("http://")
    region = "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name
    endpoint = (
        {}
        if meta.endpoint_url.endswith(".amazonaws.com") and "vpce" not in meta.endpoint_url
        else {"endpoint": meta.endpoint_url}
    )
    return options | endpoint | {"region": region, "credential_provider": provide}
