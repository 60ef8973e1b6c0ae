"""Hosts made of namespaces, each with its own address, name, processes and disk, on a bridge that leads nowhere.

`tests/cluster/launch.py` gives the tests an empty network of their own. The bridge and the services are in that one.
"""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import psutil

from support import servers

BRIDGE, SERVICES, STORE_PORT = "bridge0", "192.0.2.1", 8333
_BOOT = """
set -e
hostname "$1"
mount --bind "$2/etc-hosts" /etc/hosts
mount --bind "$2" "$3"
mount -t tmpfs none /dev/shm
echo up
while :; do sleep 3600 & wait; done
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def make_bridge():
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == [], "not our network"
    ip("link set dev lo up")
    ip(f"link add name {BRIDGE} address 02:00:00:00:00:ff type bridge")
    ip(f"address add {SERVICES}/24 dev {BRIDGE}")
    ip(f"link set dev {BRIDGE} up")


class Host:
    def __init__(self, number, folder):
        self.number, self.name, self.address = number, f"host{number}", f"192.0.2.1{number}"
        self.disk = folder / self.name
        #: Where each host sees its own disk.
        self.home = folder / "disk"
        self._process, self._started = None, []
        for path in (self.disk, self.home):
            path.mkdir(exist_ok=True)
        # As Debian's and Ubuntu's installers write it: a host's own name leads to loopback.
        (self.disk / "etc-hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}\n")  # stops the probe of cloud metadata

    @property
    def is_on(self):
        return self._process is not None

    def power_on(self):
        own = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        command = [*own, "sh", "-c", _BOOT, "sh", self.name, self.disk, self.home]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        assert self._process.stdout.readline() == b"up\n"
        [self._init] = psutil.Process(self._process.pid).children()
        peer = f"name eth0 address 02:00:00:00:00:0{self.number} netns {self._init.pid}"
        ip(f"link add name {self.name} type veth peer {peer}")
        ip(f"link set dev {self.name} up")
        for command in ("link set dev lo up", f"address add {self.address}/24 dev eth0", "link set dev eth0 up"):
            subprocess.run(self._inside(["ip", *command.split()]), check=True)
        self.connect()

    def power_off(self):
        """The cable goes first, so that no peer hears of its connections' end."""
        if self.is_on:
            ip(f"link delete dev {self.name}")
            self._init.kill()
            for process in (*self._started, self._process):
                process.communicate()
            self._process, self._started = None, []

    def connect(self):
        ip(f"link set dev {self.name} master {BRIDGE}")

    def cut_off(self):
        ip(f"link set dev {self.name} nomaster")

    def _inside(self, command):
        namespaces = ["--net", "--mount", "--uts", "--pid", f"--wdns={self.home}"]
        return ["nsenter", f"--target={self._init.pid}", *namespaces, *map(str, command)]

    def start(self, command, log, **variables):
        """Runs until the host is switched off."""
        own = {name: str(self.home) for name in ("HOME", "TMPDIR")} | {"KEYSTITCH_CACHE": f"{self.home}/cache"}
        with (self.disk / log).open("a") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            environment = os.environ | own | variables
            self._started.append(
                subprocess.Popen(self._inside(command), env=environment, start_new_session=True, **streams)
            )

    def uses_store(self, program):
        """Whether a process of this name has a connection to the object store."""
        listing = ["ss", "--tcp", "--processes", "dst", f"{SERVICES}:{STORE_PORT}"]
        return program in subprocess.check_output(self._inside(listing), text=True)

    def commands(self):
        """The command lines of the processes that run there."""
        network, found = os.readlink(f"/proc/{self._init.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(" ".join(process.cmdline()))
        return [command for command in found if command]


class Service:
    """A server beside the hosts that can be killed and started again."""

    def __init__(self, command, log: Path, ready, **variables):
        self._serving = lambda: servers.serving(command, log, ready, **variables)
        self._running = contextlib.ExitStack()

    def start(self):
        self._running.enter_context(self._serving())
        return self

    def kill(self):
        self._running.close()
