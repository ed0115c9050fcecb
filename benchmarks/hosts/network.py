"""Hosts in network namespaces, joined by links of 1 Gbit/s with 1 ms of delay each way.

The kernel's token bucket limits a link, and VDE's wirefilter delays it. No host has a route to
anything but the others, and each sees a folder of its own at the same path.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

PROGRAMS = ("ip", "tc", "wirefilter", "vde_plug")
_LIMIT = "root tbf rate 1gbit burst 512k latency 20ms"
_DELAY = "wirefilter -d 1"
_IN_OWN_FOLDER = 'mount -t tmpfs none "$HOME" && cd "$HOME" && exec "$@"'


def obstacle():
    """Why this machine cannot have such a network, or None if it can."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"needs {', '.join(missing)}, from Debian's iproute2, vde-wirefilter and vdeplug"
    try:
        with Network() as network:
            network.host()
    except subprocess.CalledProcessError as error:
        return f"needs root, network namespaces and tap devices: {error.stderr.strip()}"
    return None


def _run(command):
    subprocess.run(command.split(), check=True, capture_output=True, text=True)


class Network(ExitStack):
    """On leaving, it ends the processes that it started and removes its namespaces."""

    def __init__(self):
        super().__init__()
        self.hosts, self.switch = [], self.namespace("switch")
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        _run(f"ip -n {self.switch} link add switch up type bridge")

    def namespace(self, name):
        _run(f"ip netns add {(name := f'rff-{os.getpid()}-{name}')}")
        self.callback(_run, f"ip netns del {name}")
        return name

    def host(self):
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, process_group=0, **options))
        self.callback(_end, process)
        return process

    def ring(self, commands):
        """Pipe each command into the next, and the last into the first."""
        pipes = [os.pipe() for _ in commands]
        for number, command in enumerate(commands):
            # A full pipe drops a packet, as a switch would. Waiting for room could lock the ring.
            os.set_blocking(pipes[number][1], False)
            fcntl.fcntl(pipes[number][1], fcntl.F_SETPIPE_SZ, 2**20)
            ends = {"stdin": pipes[number - 1][0], "stdout": pipes[number][1]}
            self.start(command.split(), stderr=subprocess.DEVNULL, **ends)
        for end in chain(*pipes):
            os.close(end)


def _end(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class Host:
    def __init__(self, network, number):
        self.network, self.address, self.port = network, f"10.77.0.{number}", f"port{number}"
        self.name, plugs = network.namespace(number), []
        for space, device in ((self.name, "eth0"), (network.switch, self.port)):
            _run(f"ip -n {space} tuntap add {device} mode tap")
            _run(f"ip -n {space} link set {device} up")
            _run(f"tc -n {space} qdisc add dev {device} {_LIMIT}")
            plugs.append(f"ip netns exec {space} vde_plug tap://{device}")
        _run(f"ip -n {self.name} link set lo up")
        _run(f"ip -n {self.name} address add {self.address}/24 dev eth0")
        network.ring([plugs[0], _DELAY, plugs[1], _DELAY])
        self.connect()

    def connect(self):
        _run(f"ip -n {self.network.switch} link set {self.port} master switch")

    def cut(self):
        """Drop every packet, with no word to either end."""
        _run(f"ip -n {self.network.switch} link set {self.port} nomaster")

    def start(self, module, *arguments, **variables):
        folder = self.network.folder
        variables |= {"HOME": folder, "TMPDIR": folder, "PATH": os.environ["PATH"]}
        variables |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
        command = ["ip", "netns", "exec", self.name, "sh", "-c", _IN_OWN_FOLDER, "sh"]
        command += [sys.executable, "-m", module, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return Program(self, self.network.start(command, env=variables, **pipes))


class Program:
    """A process on a host, which takes and gives lines of JSON."""

    def __init__(self, host, process):
        self.host, self.process = host, process

    def tell(self, *words):
        print(json.dumps(words), file=self.process.stdin, flush=True)

    def answer(self):
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"{self.process.args[-2:]} has ended.")
        return json.loads(line)

    def ask(self, *words):
        self.tell(*words)
        return self.answer()

    def kill(self):
        _end(self.process)
        self.process.wait()
