"""Hosts with a kernel of their own, emulated by qemu. They need the packages of guest.txt."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bench.testbed import Node, until

ROOT = Path(__file__).parents[2]
PACKAGES = [Path(folder) for folder in os.environ["TIEPOINT_TEST_PACKAGES"].split(":")]
ETC = "alternatives group ld.so.cache netconfig os-release protocols rpc services"
# With fixed addresses, qemu translates a library once for all processes.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests norandmaps"

# The root moves to a tmpfs, because a container cannot be started from an initramfs.
INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module; done
/busybox mkdir /new
/busybox mount -t tmpfs -o mode=755 root /new
/busybox cp -a /etc /busybox /boot /new
exec /busybox switch_root /new /busybox sh -e /boot
"""
BOOT = """
{mounts}
/busybox ln -s usr/bin usr/sbin usr/lib usr/lib64 /
export PATH=/usr/bin:/usr/sbin
mkdir -p /proc /sys /dev /mnt /root /run/sshd /tmp /var/lib /var/log
chmod 1777 /tmp
ln -s /run /var/run
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir -m 1777 /dev/shm
ln -s /proc/self/fd /dev/fd
{disk}
hostname {name}
ip link set lo up
ip link set eth0 up
ip address add {address}/24 dev eth0
/usr/sbin/sshd -e -f /dev/null -h /etc/key -o PermitRootLogin=yes -o PermitEmptyPasswords=yes \
    -o MaxSessions=100
echo "{name} is up"
# The first process collects the orphans.
while :; do sleep 1000; done
"""


def run(*command, **options):
    return subprocess.check_output(list(map(str, command)), timeout=120, **options)


class Guest(Node):
    """Debian's kernel on one processor, some twenty times slower than this machine.

    It sees /usr, the checkout and the environments, read-only and cached, and shares the cluster's
    folder. All its other files are its own. A command gets its caller's variables and working
    folder, as on a Node, but a signal to the process that stands for it does not reach it. This
    process and the guest reach each other over the switch, where this one is 10.0.0.254.
    """

    def __init__(self, cluster, megabytes=1024, disk=None):
        """Returns once it has booted. `disk` is a folder at which to mount an empty ext4 disk."""
        number = len(cluster.hosts) + 1
        cluster.hosts.append(self)
        self.name, self.address, self.cluster = f"h{number}", f"10.0.0.{number}", cluster
        self._network, self._port = cluster, f"port{number}"
        self._files = cluster.folder / f"{self.name}-files"
        self._files.mkdir()
        cluster.join_switch()
        for words in (
            f"tuntap add {self._port} mode tap",
            f"link set {self._port} up master switch",
        ):
            run("ip", *words.split())
        cluster.callback(run, "ip", "link", "delete", self._port)

        self.machine = cluster.service(
            self.name,
            *f"qemu-system-x86_64 -accel tcg -cpu max,la57=off -m {megabytes}".split(),
            *[
                "-nodefaults",
                "-no-user-config",
                "-no-reboot",
                "-display",
                "none",
                "-serial",
                "stdio",
            ],
            *("-netdev", f"tap,id=net,ifname={self._port},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=net,romfile=,mac=02:00:00:00:00:{number:02}"),
            *("-append", KERNEL_OPTIONS),
            *self._lay_out(disk),
        )
        console = cluster.folder / f"{self.name}.log"

        def booted():
            assert self.machine.poll() is None, console.read_text()
            return f"{self.name} is up" in console.read_text()

        until(booted, f"{self.name} to boot", 600)
        # All commands share one connection, as a handshake is slow there.
        socket = self._files / "ssh"
        self._ssh = f"ssh -F /dev/null -S {socket} -o BatchMode=yes root@{self.address}"
        options = ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
        options += ["-oPubkeyAuthentication=no", "-oConnectionAttempts=100"]
        cluster.service(f"{self.name}-ssh", *self._ssh.split(), "-MN", *options)
        until(socket.exists, f"a connection to {self.name}")

    def inside(self):
        return ["bash", "-c", f'exec {self._ssh} "$(export -p); cd ${{PWD@Q}}; exec ${{*@Q}}"', "-"]

    def _lay_out(self, disk):
        """Writes the initramfs and the disk, and returns qemu's options for them."""
        kernel = next(path for top in [*PACKAGES, Path("/")] for path in top.glob("boot/vmlinuz-*"))
        options = ["-kernel", kernel, "-initrd", self._files / "initramfs"]
        mounts = []
        shares = ["/usr", ROOT, Path(sys.prefix).parent, self.cluster.folder]
        for tag, path in enumerate(shares):
            mode = "rw" if path == self.cluster.folder else "ro,cache=loose"
            share = f"local,path={path},mount_tag=s{tag},security_model=none,multidevs=remap"
            options += ["-virtfs", share + ("" if mode == "rw" else ",readonly=on")]
            mounts += [
                f"/busybox mkdir -p {path}",
                f"/busybox mount -t 9p -o trans=virtio,msize=512000,{mode} s{tag} {path}",
            ]
        if disk:
            run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", self._files / "disk", "8G")
            options += ["-drive", f"file={self._files}/disk,format=raw,if=virtio,cache=unsafe"]
            disk = f"modprobe virtio_blk; mkdir -p {disk}; mount -t ext4 /dev/vda {disk}"

        top = self._files / "root"
        (top / "modules").mkdir(parents=True)
        (top / "etc").mkdir()
        version = kernel.name.removeprefix("vmlinuz-")
        wanted = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p"]
        needed = run("modprobe", "-S", version, "--show-depends", "-a", *wanted, text=True)
        for order, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", needed))):
            shutil.copy(module, top / f"modules/{order:02}.ko")
        shutil.copy("/usr/bin/busybox", top)
        for folder in [Path("/"), *PACKAGES]:
            for name in ETC.split():
                if (path := folder / "etc" / name).exists():
                    run("cp", "-RH", path, top / "etc")
        shutil.copy(self.cluster.folder / "hosts", top / "etc")
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", top / "etc/key")
        users = "root::0:0::/root:/bin/bash\nsshd:*:100:65534::/:\nnobody:*:65534:65534::/:\n"
        (top / "etc/passwd").write_text(users)
        (top / "boot").write_text(
            BOOT.format(
                mounts="\n".join(mounts), disk=disk or "", name=self.name, address=self.address
            )
        )
        (top / "init").write_text(INIT)
        (top / "init").chmod(0o755)
        run("sh", "-c", "find . | busybox cpio -o -H newc >../initramfs", cwd=top)
        return options
