"""Several sites on one machine, joined by a slow link. Needs root and iproute2.

Each site is a network namespace whose only interface is shaped by a token bucket. Two sites share
one veth pair; more meet at a bridge in a namespace of its own. With latency, each has a tun device
instead, and delay_line.c joins them. The namespaces have no names: only our descriptors and
processes keep them alive, so the kernel removes all of it however we end.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hsgd.launch import LocalWorkers

_INTERFACE = "site"
_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _BARE_TUN = 0x400454CA, 0x1001
_OWN_NAMESPACE = "/proc/thread-self/ns/net"


class TestBedUnavailable(RuntimeError):
    __test__ = False


class Sites:
    """``count`` sites, each of which can send ``megabits`` a second to the others.

    ``round_trip`` is in seconds, and needs a C compiler.
    """

    def __init__(
        self, count: int, megabits: float, burst_kilobytes: int = 128, round_trip: float = 0.0
    ) -> None:
        if not (shutil.which("ip") and shutil.which("tc")):
            raise TestBedUnavailable("the shaped link needs `ip` and `tc`: install iproute2")
        self._namespaces: list[int] = []
        self.count, self._burst = count, burst_kilobytes
        self._delay_line: subprocess.Popen[bytes] | None = None
        try:
            self._connect(round_trip)
            self.shape(megabits)
        except BaseException:
            self.close()
            raise

    def shape(self, megabits: float, burst_kilobytes: int = 0, queue_ms: int = 100) -> None:
        bucket = (
            f"tbf rate {megabits}mbit burst {burst_kilobytes or self._burst}kb latency {queue_ms}ms"
        )
        for site in range(self.count):
            self._run(site, f"tc qdisc replace dev {_INTERFACE} root {bucket}")

    def link_to_hub(self, hub: int, megabits: float, burst_kilobytes: int) -> None:
        """Give each site this link to the hub, which can serve all at once, as a cloud's can."""
        # A slow link's queue must still hold some packets.
        self.shape(megabits, burst_kilobytes, queue_ms=max(100, round(200 / megabits)))
        place, burst = f"dev {_INTERFACE} parent 1:", f"{burst_kilobytes}kb"
        self._run(hub, f"tc qdisc del dev {_INTERFACE} root")
        self._run(hub, f"tc qdisc add dev {_INTERFACE} root handle 1: htb")
        for at in range(1, self.count + 1):
            rate = f"rate {megabits}mbit burst {burst} cburst {burst}"
            self._run(hub, f"tc class add {place} classid 1:{at} htb {rate} quantum 1500")
            self._run(hub, f"tc filter add {place} u32 match ip dst 192.0.2.{at} flowid 1:{at}")

    def workers(self, site_of_rank: Sequence[int]) -> LocalWorkers:
        paths = [self.path(site) for site in site_of_rank]
        return LocalWorkers(len(paths), prepare=functools.partial(move_in, paths), import_once=True)

    def bytes_sent(self) -> list[int]:
        """What each site has sent so far, by its interface's counter."""
        command = f"ip -json -stats link show {_INTERFACE}"
        reports = (json.loads(self._run(site, command)) for site in range(self.count))
        return [report[0]["stats64"]["tx"]["bytes"] for report in reports]

    @contextlib.contextmanager
    def inside(self, site: int) -> Iterator[None]:
        """Processes started in this block live at ``site``, whose address is 192.0.2.(site + 1)."""
        with _returning_home():
            _call("setns", self._namespaces[site], _CLONE_NEWNET)
            yield

    def close(self) -> None:
        if self._delay_line is not None:
            with self._delay_line:
                self._delay_line.kill()
            self._delay_line = None
        while self._namespaces:
            os.close(self._namespaces.pop())

    def _connect(self, round_trip: float) -> None:
        for _ in range(self.count + (self.count > 2)):
            self._namespaces.append(_new_namespace())
        pair = f"type veth peer name {_INTERFACE} netns"
        if round_trip:
            self._start_delay_line(round_trip / 2)
        elif self.count == 2:
            self._run(0, f"ip link add name {_INTERFACE} {pair} {self.path(1)}")
        else:
            hub = self.count
            self._run(hub, "ip link add name hub up type bridge")
            for site in range(self.count):
                self._run(hub, f"ip link add name port{site} {pair} {self.path(site)}")
                self._run(hub, f"ip link set port{site} master hub up")
        for site in range(self.count):
            # A range reserved for documentation, and with no route out of these namespaces.
            self._run(site, f"ip address add 192.0.2.{site + 1}/24 dev {_INTERFACE}")
            self._run(site, f"ip link set {_INTERFACE} up")
            self._run(site, "ip link set lo up")

    def _start_delay_line(self, seconds: float) -> None:
        with contextlib.ExitStack() as ours:
            program = Path(ours.enter_context(tempfile.TemporaryDirectory()), "delay_line")
            try:
                source = Path(__file__).with_name("delay_line.c")
                subprocess.run(["cc", "-O2", source, "-o", program], check=True, timeout=60)
                devices = []
                for site in range(self.count):
                    with self.inside(site):
                        devices.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                    ours.callback(os.close, devices[-1])
                    fcntl.ioctl(
                        devices[-1],
                        _TUNSETIFF,
                        struct.pack("16sH22x", _INTERFACE.encode(), _BARE_TUN),
                    )
                    self._run(site, f"ip link set {_INTERFACE} txqueuelen 10000")
            except OSError as error:
                raise TestBedUnavailable(f"latency needs cc and tun devices: {error}") from error
            command = [str(program), *map(str, (round(1e6 * seconds), *devices))]
            self._delay_line = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=devices)

    def path(self, site: int) -> str:
        return f"/proc/{os.getpid()}/fd/{self._namespaces[site]}"

    def _run(self, site: int, command: str) -> str:
        with self.inside(site):
            done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
        if done.returncode:
            raise TestBedUnavailable(f"`{command}` failed: {done.stderr.strip()}")
        return done.stdout


def two_sites(megabits: float, round_trip: float = 0.0) -> contextlib.closing[Sites]:
    return contextlib.closing(Sites(2, megabits, round_trip=round_trip))


def _new_namespace() -> int:
    with _returning_home():
        _call("unshare", _CLONE_NEWNET)
        return os.open(_OWN_NAMESPACE, os.O_RDONLY)


@contextlib.contextmanager
def _returning_home() -> Iterator[None]:
    if not Path(_OWN_NAMESPACE).exists():
        raise TestBedUnavailable("the shaped link needs Linux's network namespaces")
    with open(_OWN_NAMESPACE) as home:
        try:
            yield
        finally:
            _call("setns", home.fileno(), _CLONE_NEWNET)


def move_in(paths: Sequence[str], rank: int) -> None:
    with open(paths[rank]) as namespace:
        _call("setns", namespace.fileno(), _CLONE_NEWNET)
    os.environ["GLOO_SOCKET_IFNAME"] = _INTERFACE


def _call(function: str, *args: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        reason = os.strerror(ctypes.get_errno())
        raise TestBedUnavailable(f"the shaped link needs root ({function}: {reason})")
