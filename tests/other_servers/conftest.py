"""Servers that CI does not install. `nox -s servers` tests those that are on the PATH."""

import base64
import importlib.util
import shutil
import subprocess
import uuid

import pytest
from support.relay import Relay
from support.servers import PASSWORD, Daemon, Port

from jobflow.pollers import Destination


def installed(program, *modules):
    if not (path := shutil.which(program)) or not all(map(importlib.util.find_spec, modules)):
        pytest.skip(f"{' or '.join([program, *modules])} is not installed")
    return path


class Served:
    """A running server behind a relay. `make` gives a new, empty folder on the relay's port."""

    def __init__(self, folder, command, make):
        self._daemon, self._port, self._make = Daemon(folder, command), Port(), make
        self.relay = Relay(self._port.number, self._daemon.port)
        self.relay.start()

    def folder(self):
        return self._make(f"x{uuid.uuid4().hex[:12]}", self.relay.port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.relay.stop()
        self._daemon.close()
        self._port.release()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    program, folder = installed("azurite-blob", "adlfs"), tmp_path_factory.mktemp("azurite")
    key = base64.b64encode(PASSWORD.encode()).decode()

    def make(name, port):
        import adlfs

        login = f"AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/test"
        adlfs.AzureBlobFileSystem(connection_string=login).mkdir(name)
        return Destination(f"az://{name}/inbox", storage_options={"connection_string": login})

    flags = ["--location", folder, "--disableTelemetry", "--skipApiVersionCheck", "--silent", "--loose"]
    command = ["env", f"AZURITE_ACCOUNTS=test:{key}", program, *flags, "--blobHost", "127.0.0.1"]
    with Served(folder, lambda port: [*command, "--blobPort", port], make) as served:
        yield served


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    program, folder = installed("gcp-storage-emulator", "gcsfs"), tmp_path_factory.mktemp("gcs")

    def make(name, port):
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}
        return Destination(f"gs://scans/{name}", storage_options=options)

    command = [program, "-d", folder, "start", "--host", "127.0.0.1", "--default-bucket", "scans", "-q"]
    with (
        pytest.MonkeyPatch.context() as patch,
        Served(folder, lambda port: [*command, "--port", port], make) as served,
    ):
        patch.setenv("NO_GCE_CHECK", "true")  # nothing may reach for the instance metadata address
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{served.relay.port}")
        yield served


def _rclone(protocol, folder, *flags):
    command = [installed("rclone"), "--config", folder / "none", "serve", protocol, folder, *flags]
    return lambda port: [*command, "--dir-cache-time", "0s", "--addr", f"127.0.0.1:{port}"]


@pytest.fixture(scope="session")
def webdav(tmp_path_factory):
    installed("rclone", "webdav4")
    root = tmp_path_factory.mktemp("webdav")

    def make(name, port):
        (root / name).mkdir()
        return Destination(f"webdav://{name}", storage_options={"base_url": f"http://127.0.0.1:{port}"})

    with Served(root, _rclone("webdav", root), make) as served:
        served.root = root
        yield served


@pytest.fixture(scope="session")
def rclone_sftp(tmp_path_factory):
    root = tmp_path_factory.mktemp("rclone")
    subprocess.run([installed("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", root / "key"], check=True)

    def make(name, port):
        (root / name).mkdir()
        (root / "hosts").write_text(f"[127.0.0.1]:{port} {(root / 'key.pub').read_text()}")
        options = {"known_hosts": root / "hosts", "allow_agent": False, "look_for_keys": False}
        return Destination(f"sftp://scanner:{PASSWORD}@127.0.0.1:{port}/{name}", storage_options=options)

    command = _rclone("sftp", root, "--user", "scanner", "--pass", PASSWORD, "--key", root / "key")
    with Served(root, command, make) as served:
        yield served
