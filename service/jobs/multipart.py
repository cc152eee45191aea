"""Unfinished multipart uploads, which use space in S3 but are not listed. obstore can neither list nor abort them."""

import os
from collections.abc import Callable
from contextlib import closing

import botocore.session
from botocore.config import Config
from obstore.store import S3Store


def abort(store: S3Store, folder: str, is_abandoned: Callable[[str], bool]) -> None:
    """Abort the uploads in a folder of the store that are abandoned, going by their paths within it."""
    bucket, prefix = store.config["bucket"], f"{store.prefix or ''}/{folder}/".lstrip("/")
    # The two libraries read the same credentials, but botocore does not know these two variables.
    client = botocore.session.Session().create_client(
        "s3",
        endpoint_url=store.config.get("endpoint") or os.environ.get("AWS_ENDPOINT"),
        region_name=store.config.get("region") or os.environ.get("AWS_REGION"),
        config=Config(connect_timeout=5, read_timeout=10, retries={"total_max_attempts": 1}),
    )
    with closing(client):
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix)
        for upload in [upload for page in pages for upload in page.get("Uploads", [])]:
            if is_abandoned(upload["Key"].removeprefix(prefix)):
                client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
