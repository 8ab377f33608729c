"""Real S3, SMB, SFTP, FTP and FTPS servers on loopback, as pytest fixtures.

`s3_server`, `smb_server`, `sftp_server`, `ftp_server`, `ftps_server` and `vsftpd_server` each give an empty
folder on a running server, and `server` gives each of them in turn. All have:

    url, storage_options            what a Folder needs; the options are JSON
    put(name, content), read(name), remove(name), names(), files()
                                    behind jobflow's back, even in an outage
    stop(), start()                 an outage that cuts every connection and keeps the data
    stall(), resume()               a server that keeps its connections and answers nothing
    connections()                   how many are open

Names are `/`-separated paths from the folder.
"""

import getpass
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from support.relay import Relay

PASSWORD = "s3cret-Pa55word"
HERE = Path(__file__).parent


def require(found, what):
    if os.name == "nt":  # `Daemon` works by signals and /proc
        pytest.skip("needs a Linux server or program")
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Port:
    """A port that stays ours while its server is down: bound, so no other test gets it, but not listening."""

    def __init__(self):
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.number = self._holder.getsockname()[1]

    def release(self):
        self._holder.close()


class Daemon:
    """A server process of ours, with the processes that it starts."""

    def __init__(self, folder, command):
        self.folder = folder
        self._port = Port()
        self.port = self._port.number
        self._command = [str(part) for part in command(self.port)]
        self._process = None
        self._stopping = threading.Lock()
        self.start()

    def start(self):
        with self._stopping:  # an outage shows before `stop` has returned in another thread
            if self._process:
                return
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        wait_until(
            lambda: self._process.poll() is not None or is_listening(self.port), "the server to listen"
        )
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        with self._stopping:
            if self._process:
                self.signal(signal.SIGKILL)
                self._process.wait()
                self._process = None

    def signal(self, number):
        for pid in _family(self._process.pid) if self._process else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def connections(self):
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
        return sum(row[2].endswith(f":{self.port:04X}") and row[3] in ("01", "08") for row in rows)

    def close(self):
        self.stop()
        self._port.release()


def _family(pid):
    """A process and its descendants. sshd gives each login a process group of its own."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


class DiskServer:
    """A folder of this machine, `root`, as a server shows it."""

    def __init__(self, daemon, root, url, storage_options):
        self.root, self.url, self.storage_options = root, url, storage_options
        self.port = daemon.port
        self.start, self.stop, self.connections = daemon.start, daemon.stop, daemon.connections
        self._daemon = daemon
        root.mkdir(parents=True)

    def stall(self):
        self._daemon.signal(signal.SIGSTOP)

    def resume(self):
        self._daemon.signal(signal.SIGCONT)

    def put(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        upload = self.root.with_name(f"upload-{uuid.uuid4().hex}")
        upload.write_bytes(content)
        upload.replace(self.root / name)

    def read(self, name):
        return (self.root / name).read_bytes()

    def remove(self, name):
        (self.root / name).unlink()

    def names(self):
        walk = os.walk(self.root)
        return sorted(
            Path(folder, name).relative_to(self.root).as_posix()
            for folder, _, names in walk
            for name in names
        )

    def files(self):
        return {name: self.read(name) for name in self.names()}

    def tidy(self):
        self.resume()
        self.start()


class S3Server:
    """The folder `inbox` in a new bucket. moto keeps its data in memory, so outages happen at a relay."""

    def __init__(self, client, moto_port):
        self.client = client
        self.bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        client.create_bucket(Bucket=self.bucket)
        self._port = Port()
        self.port = self._port.number
        self.relay = Relay(self.port, moto_port)
        self.start, self.stop = self.relay.start, self.relay.stop
        self.stall, self.resume = self.relay.flowing.clear, self.relay.flowing.set
        self.url = f"s3://{self.bucket}/inbox"
        self.storage_options = {
            "key": "dummy-key",
            "secret": PASSWORD,
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
        self.start()

    def connections(self):
        return len(self.relay.clients)

    def put(self, name, content):
        self.client.put_object(Bucket=self.bucket, Key=f"inbox/{name}", Body=content)

    def read(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=f"inbox/{name}")["Body"].read()

    def remove(self, name):
        self.client.delete_object(Bucket=self.bucket, Key=f"inbox/{name}")

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix="inbox/")
        return sorted(
            item["Key"].removeprefix("inbox/") for page in pages for item in page.get("Contents", ())
        )

    def files(self):
        return {name: self.read(name) for name in self.names()}

    def tidy(self):
        self.stop()
        self._port.release()


@pytest.fixture(scope="session")
def _moto(tmp_path_factory):
    for module in ("moto", "flask", "s3fs"):
        require(importlib.util.find_spec(module), module)
    import boto3

    with pytest.MonkeyPatch.context() as patch:
        # Nothing may reach for this machine's AWS settings, a proxy or the instance metadata address.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))
        daemon = Daemon(
            tmp_path_factory.mktemp("moto"), lambda port: [sys.executable, HERE / "s3_server.py", port]
        )
        client = boto3.Session("dummy-key", PASSWORD, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://127.0.0.1:{daemon.port}"
        )
        yield client, daemon.port
        daemon.close()


@pytest.fixture
def s3_server(_moto):
    server = S3Server(*_moto)
    yield server
    server.tidy()


@pytest.fixture(scope="session")
def _sshd(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    require(sshd, "Debian's openssh-server")
    require(importlib.util.find_spec("paramiko"), "paramiko")
    folder = tmp_path_factory.mktemp("sshd")
    for name, kind in {"host": "ed25519", "host_ecdsa": "ecdsa", "user": "ed25519"}.items():
        subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", folder / name], check=True)
    (folder / "home").mkdir()
    (folder / "config").write_text(
        f"""
        ListenAddress 127.0.0.1
        HostKey {folder}/host
        HostKey {folder}/host_ecdsa
        AuthorizedKeysFile {folder}/user.pub
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        UsePAM no
        DisableForwarding yes
        Subsystem sftp internal-sftp
        ForceCommand internal-sftp -d {folder}/home
        """
    )
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # as root, sshd insists on it
    daemon = Daemon(folder, lambda port: [sshd, "-D", "-e", "-f", folder / "config", "-p", port])
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{daemon.port} {(folder / 'host.pub').read_text()}")
    yield daemon
    daemon.close()


@pytest.fixture
def sftp_server(_sshd):
    """Also has `keys`, the folder of host.pub, host_ecdsa.pub and user.pub."""
    root = _sshd.folder / "home" / uuid.uuid4().hex[:12] / "inbox"
    options = {
        "key_filename": str(_sshd.folder / "user"),
        "known_hosts": str(_sshd.folder / "known_hosts"),
        "allow_agent": False,
        "look_for_keys": False,
    }
    server = DiskServer(_sshd, root, f"sftp://{getpass.getuser()}@127.0.0.1:{_sshd.port}{root}", options)
    server.keys = _sshd.folder
    yield server
    server.tidy()


@pytest.fixture(scope="session")
def _ftp_daemons(tmp_path_factory):
    for module in ("pyftpdlib", "OpenSSL", "trustme"):
        require(importlib.util.find_spec(module), module)
    import trustme

    daemons = {}

    def daemon(kind, certified):
        if (kind, certified) not in daemons:
            folder = tmp_path_factory.mktemp(kind)
            (folder / "home").mkdir()
            authority = trustme.CA()
            authority.cert_pem.write_to_path(folder / "ca.pem")
            authority.issue_cert(certified).private_key_and_cert_chain_pem.write_to_path(
                folder / "server.pem"
            )
            arguments = [folder / "home", "scanner", PASSWORD, kind, folder / "server.pem"]
            command = [sys.executable, HERE / "ftp_server.py"]
            daemons[kind, certified] = Daemon(folder, lambda port: [*command, port, *arguments])
        return daemons[kind, certified]

    yield daemon
    for started in daemons.values():
        started.close()


@pytest.fixture
def make_ftp_server(_ftp_daemons):
    """Takes "ftp", "ftp-old", "ftps" or "ftps-implicit". The account "reader" may only list."""
    servers = []

    def make(kind, certified="127.0.0.1"):
        daemon = _ftp_daemons(kind, certified)
        path = f"{uuid.uuid4().hex[:12]}/inbox"
        scheme, _, variant = kind.partition("-")
        options = {"ca_file": str(daemon.folder / "ca.pem")} if scheme == "ftps" else {}
        if variant == "implicit":
            options["tls"] = "implicit"
        url = f"{scheme}://scanner:{PASSWORD}@127.0.0.1:{daemon.port}/{path}"
        servers.append(DiskServer(daemon, daemon.folder / "home" / path, url, options))
        return servers[-1]

    yield make
    for server in servers:
        server.tidy()


@pytest.fixture
def ftp_server(make_ftp_server):
    return make_ftp_server("ftp")


@pytest.fixture
def ftps_server(make_ftp_server):
    return make_ftp_server("ftps")


def _program(name, package):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    require(path and os.geteuid() == 0, f"Debian's {package}, for root to run,")
    return path


@pytest.fixture(scope="session")
def _vsftpd():
    vsftpd = _program("vsftpd", "vsftpd")
    with tempfile.TemporaryDirectory() as name:  # where its unprivileged user can get to
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "empty").mkdir()
        settings = dict.fromkeys(["listen", "anonymous_enable", "write_enable"], "YES")
        settings |= {f"anon_{right}_enable": "YES" for right in ("upload", "mkdir_write", "other_write")}
        settings |= {"anon_world_readable_only": "NO", "seccomp_sandbox": "NO", "anon_umask": "022"}
        settings |= {
            "listen_address": "127.0.0.1",
            "anon_root": folder,
            "secure_chroot_dir": folder / "empty",
        }
        (folder / "config").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        daemon = Daemon(folder, lambda port: [vsftpd, folder / "config", f"-olisten_port={port}"])
        yield daemon
        daemon.close()


@pytest.fixture
def vsftpd_server(_vsftpd):
    path = f"{uuid.uuid4().hex[:12]}/inbox"
    url = f"ftp://anonymous@127.0.0.1:{_vsftpd.port}/{path}"
    umask = os.umask(0)  # its user must be able to change whatever a test makes
    server = DiskServer(_vsftpd, _vsftpd.folder / path, url, {})
    yield server
    os.umask(umask)
    server.tidy()


@pytest.fixture(scope="session")
def _samba():
    smbd, pdbedit = _program("smbd", "samba"), _program("pdbedit", "samba")
    require(importlib.util.find_spec("smbprotocol"), "smbprotocol")
    with tempfile.TemporaryDirectory() as name:  # with a path that is short enough for its sockets
        folder = Path(name)
        folder.chmod(0o755)
        config = ["[global]", "interfaces = 127.0.0.1", "bind interfaces only = yes", "load printers = no"]
        config += [f"{kind} directory = {folder}" for kind in ("lock", "state", "cache", "pid")]
        config += [f"private dir = {folder}", f"ncalrpc dir = {folder}/rpc", f"log file = {folder}/log"]
        config += ["map to guest = bad user"]
        for share in ("scans", "archive"):
            (folder / share).mkdir()
            config += [f"[{share}]", f"path = {folder / share}", "read only = no", "guest ok = yes"]
        (folder / "config").write_text("\n".join(config))
        for user in ("root", "daemon"):
            command = [pdbedit, "-s", folder / "config", "-a", "-t", "-u", user]
            subprocess.run(command, input=f"{PASSWORD}\n" * 2, text=True, check=True, capture_output=True)
        # In a session of its own, since it signals its whole process group when it ends.
        daemon = Daemon(folder, lambda port: [smbd, "-F", "-s", folder / "config", "-p", port])
        yield daemon
        daemon.close()


@pytest.fixture
def smb_server(_samba):
    """Also has `archive`, the folder of a second share. The account "daemon" may only read."""
    path = f"scans/{uuid.uuid4().hex[:12]}/inbox"
    url = f"smb://root@127.0.0.1:{_samba.port}/{path}"
    server = DiskServer(_samba, _samba.folder / path, url, {"password": PASSWORD})
    server.archive = _samba.folder / "archive"
    yield server
    server.tidy()


@pytest.fixture(params=["s3", "smb", "sftp", "ftps", "vsftpd"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")
