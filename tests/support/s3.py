"""An S3 server on loopback, and the settings that keep clients from asking any other host."""

import contextlib
import logging
import os
import urllib.request
from unittest import mock

import pytest

BUCKET = "checkpoints"


@contextlib.contextmanager
def server():
    """Start moto's server with one empty bucket, and yield its URL."""
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto.start()
    try:
        endpoint = "http://127.0.0.1:%d" % moto.get_host_and_port()[1]  # noqa: UP031
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with client_of(endpoint):
            without_proxy.open(
                urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT"), timeout=60
            ).close()
            yield endpoint
    finally:
        moto.stop()


@contextlib.contextmanager
def client_of(endpoint):
    """Inside, s3:// URLs go to `endpoint`."""
    import fsspec

    environment = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    with mock.patch.dict(os.environ, environment), mock.patch.dict(fsspec.config.conf, s3=options):
        yield
