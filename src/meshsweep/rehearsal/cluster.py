"""A real SLURM cluster on this machine: three pretend nodes with four pretend GPUs each, on the loopback address."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from meshsweep.errors import InputError
from meshsweep.files import MIB
from meshsweep.rehearsal.namespace import Namespace

NODES = ("n1", "n2", "n3")
NODE = "CPUs=16 Gres=gpu:4"
ACCOUNT, QOS = "bench", "high"
PACKAGES = "slurm-wlm slurmdbd munge mariadb-server"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "slurmdbd", "mariadbd")
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"
_START_WAIT_S = 60


def missing_programs() -> list[str]:
    return [program for program in _PROGRAMS if not shutil.which(program, path=_PATH)]


def node_memory_mib() -> int:
    """The nodes together have three quarters of the host's memory, or of its container's."""
    host_bytes = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            host_bytes = min(host_bytes, int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(32000, host_bytes * 3 // 4 // len(NODES) // MIB // 16 * 16)


def _free_ports(count: int) -> list[int]:
    """Consecutive free ports, below the range for outgoing connections, which could take one before it is bound."""
    while True:
        first = 20000 + secrets.randbelow(10000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return list(range(first, first + count))


class RehearsalCluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.conf = self.folder / "slurm.conf"
        self._user = getpass.getuser()
        self._node = NODE
        self._munge = self.folder / "munge.socket"
        self._namespace = Namespace(self.folder / "namespace.pid")

    @property
    def _env(self) -> dict[str, str]:
        return os.environ | {"PATH": _PATH, "SLURM_CONF": str(self.conf)}

    def call(self, *command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a command inside the cluster's PID namespace, where the daemons' pid files are valid."""
        words = [*self._namespace.entering(self.folder), *map(str, command)]
        result = subprocess.run(words, env=self._env, capture_output=True, text=True)
        if check and result.returncode:
            raise InputError(f"{command[0]} failed: {result.stderr.strip() or f'see the logs in {self.folder}'}")
        return result

    def start(self, has_accounting: bool = True, node: str = NODE) -> None:
        """`node` is each node's hardware as slurm.conf writes it, without the memory."""
        self._node = node
        if missing := missing_programs():
            raise InputError(f"{missing[0]} was not found; on Debian: apt-get install {PACKAGES}")
        if " " in str(self.folder) or len(str(self._munge)) > 100:
            raise InputError(f"{self.folder}: SLURM needs a path of under 85 characters, without spaces")
        if self._namespace.is_open:
            raise InputError(f"{self.folder}: this cluster is running already")
        if self.folder.exists() and any(self.folder.iterdir()) and not (self.folder / "munge.key").exists():
            raise InputError(f"{self.folder}: the folder holds other files; name a new one")
        for name in ("state", "mariadb", *NODES):
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir(parents=True)
        # A daemon would take the number in an old file for a rival's, and end that process.
        for stale in (*self.folder.glob("*.pid"), *self.folder.glob("*.socket*")):
            stale.unlink()
        self._write_private("munge.key", secrets.token_hex(256))
        self._namespace.open(self._env)
        try:
            self._start_daemons(has_accounting)
        except BaseException:
            self._namespace.close()
            raise

    def _start_daemons(self, has_accounting: bool) -> None:
        controller_port, accounting_port, database_port, *node_ports = _free_ports(3 + len(NODES))
        files = [f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.call("munged", "--force", f"--socket={self._munge}", *files)
        self._write_conf(controller_port, node_ports, accounting_port if has_accounting else None)
        if has_accounting:
            self._start_accounting(accounting_port, database_port)
        self.call("slurmctld")
        for node in NODES:
            self.call("slurmd", "-N", node)
        idle = ("sinfo", "--noheader", "--partition=gpu", "--states=idle", "--format=%D %t")
        self._wait_for("the nodes", lambda: self.call(*idle, check=False).stdout.split() == [str(len(NODES)), "idle"])

    def _write_conf(self, port: int, node_ports: list[int], accounting_port: int | None) -> None:
        host, folder = socket.gethostname().partition(".")[0], self.folder
        settings = {
            "ClusterName": "rehearsal",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": port,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "AuthInfo": f"socket={self._munge}",
            **dict.fromkeys(("SlurmUser", "SlurmdUser"), self._user),
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "%n",
            **{f"Slurmctld{kind}File": folder / f"slurmctld.{kind.lower()}" for kind in ("Pid", "Log")},
            **{f"Slurmd{kind}File": folder / f"%n.{kind.lower()}" for kind in ("Pid", "Log")},
            # The nodes claim hardware that the host lacks, and get by without cgroups.
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "JobAcctGatherType": "jobacct_gather/linux",
            "JobAcctGatherParams": "OverMemoryKill",
            "JobAcctGatherFrequency": "task=1",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": node_memory_mib() // 16,
            "GresTypes": "gpu",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,bf_interval=2",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "CANCEL",
            "ReturnToService": 2,
            "KillWait": 5,
            "MpiDefault": "none",
            "MailProg": "/bin/true",
        }
        if accounting_port:
            accounting = {"Type": "accounting_storage/slurmdbd", "Host": "127.0.0.1", "Port": accounting_port}
            accounting |= {"Pass": self._munge, "TRES": "gres/gpu", "Enforce": "associations,qos,limits"}
            settings |= {f"AccountingStorage{name}": value for name, value in accounting.items()}
        hardware = (
            f"NodeHostname={host} NodeAddr=127.0.0.1 {self._node} RealMemory={node_memory_mib()} Features=pretend"
        )
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += [f"NodeName={node} Port={port} {hardware}" for node, port in zip(NODES, node_ports, strict=True)]
        partitions = ("gpu Default=YES", "short MaxTime=2", "urgent PriorityTier=2")
        self.conf.write_text("\n".join([*lines, *(f"PartitionName={words} Nodes=ALL" for words in partitions), ""]))
        for index in range(4):
            (folder / f"gpu{index}").unlink(missing_ok=True)
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n" * ("Gres=" in self._node))

    def _start_accounting(self, port: int, database_port: int) -> None:
        data, database_socket = self.folder / "mariadb", self.folder / "mariadb.socket"
        # A starting server deletes the temporary tables in its tmpdir, which in /tmp could be another server's.
        folders = (f"--datadir={data}", f"--tmpdir={self.folder}")
        common = ("--no-defaults", *folders, f"--user={self._user}", "--innodb-log-file-size=8M")
        self.call("mariadb-install-db", *common, "--skip-test-db")
        address = (f"--socket={database_socket}", "--bind-address=127.0.0.1", f"--port={database_port}")
        files = (f"--pid-file={self.folder}/mariadb.pid", f"--log-error={self.folder}/mariadb.log")
        self.call("bash", "-c", 'setsid mariadbd "$@" >/dev/null 2>&1 &', "-", *common, *address, *files)
        password = secrets.token_hex(12)
        grant = f"grant all on slurm_acct_db.* to 'slurm'@'127.0.0.1' identified by '{password}'"
        client = ("mariadb", "--no-defaults", f"--socket={database_socket}", f"--execute={grant}")
        self._wait_for("MariaDB", lambda: not self.call(*client, check=False).returncode)
        storage = {"Type": "accounting_storage/mysql", "Host": "127.0.0.1", "Port": database_port}
        settings = {
            **{f"Storage{name}": value for name, value in (storage | {"User": "slurm", "Pass": password}).items()},
            **{f"{kind}File": self.folder / f"slurmdbd.{kind.lower()}" for kind in ("Pid", "Log")},
            "AuthInfo": f"socket={self._munge}",
            "CommunicationParameters": "NoInAddrAny",
            "DbdHost": "localhost",
            "DbdPort": port,
            "SlurmUser": self._user,
        }
        self._write_private("slurmdbd.conf", "".join(f"{name}={value}\n" for name, value in settings.items()))
        self.call("slurmdbd")
        self._wait_for("slurmdbd", lambda: not self.call("sacctmgr", "list", "cluster", check=False).returncode)
        user = ("user", self._user, f"account={ACCOUNT}", f"qos=normal,{QOS}")
        for entity in (("cluster", "rehearsal"), ("qos", QOS), ("account", ACCOUNT), user):
            self.call("sacctmgr", "--immediate", "add", *entity)

    def _write_private(self, name: str, text: str) -> None:
        (self.folder / name).touch(0o600)
        (self.folder / name).write_text(text)

    def _wait_for(self, what: str, is_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_WAIT_S
        while not is_up():
            if time.monotonic() > deadline:
                raise InputError(f"{what} did not come up; see the logs in {self.folder}")
            time.sleep(0.2)

    def stop(self) -> None:
        if self._namespace.is_open:
            # A cancelled job still notes its end.
            self.call("scancel", f"--user={self._user}", check=False)
            with contextlib.suppress(InputError):
                self._wait_for("an empty queue", lambda: not self.call("squeue", "--noheader", check=False).stdout)
        self._namespace.close()
