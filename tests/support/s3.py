"""A real S3 server on loopback: SeaweedFS."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import s3fs

from tests.support.ranks import free_port, wait_until

KEY, SECRET = "tester", "the-secret"


@contextmanager
def private_s3(folder):
    """Yields a client, with a bucket named `bucket`, and the variables that lead to the server."""
    login = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity = {"name": KEY, "actions": ["Admin", "Read", "Write", "List"]} | login
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    ports = {f"{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")}
    words = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    words += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=8",
        "-master.telemetry=false",
    ]
    words += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url)

    def has_bucket():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(Exception):
            client.makedirs("bucket", exist_ok=True)
            client.pipe("bucket/ready", b"yes")
            return True

    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(words, stderr=log, cwd=folder) as server,
    ):
        try:
            wait_until(has_bucket, "SeaweedFS")
            env = {name: value for name, value in os.environ.items() if "AWS_" not in name}
            env |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true"}
            yield client, env | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        finally:
            server.kill()
