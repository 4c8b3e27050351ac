"""A container runtime for the stand-in kubelet: bubblewrap, in a network namespace for each pod.

A pod gets what its manifest says: command, variables, capabilities and volumes. Its image is this machine's root, with
or without the tests' Python environment. The network has no route out. Its DNS answers from the real controller's
EndpointSlices, under a domain that is not the usual one.
"""

import base64
import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from halay._cluster.local import sandbox
from halay._linux import pidfd_open, pidfd_send_signal
from tests.requirements import require_command, require_programs
from tests.rig.kubernetes import path_of
from tests.rig.kubernetes_kubelet import IMAGE

DOMAIN = "rig.test"
_DNS = "10.79.0.254"
# CRI-O's, which are fewer than containerd's.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE", "KILL")
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class Network:
    """A namespace that ends with this process."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            raise RuntimeError("cannot make a network namespace")
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def configure(self, *commands):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def socket(self, kind=socket.SOCK_STREAM):
        def make():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                    raise OSError("cannot enter a network namespace")
            return socket.socket(type=kind)

        with ThreadPoolExecutor(1) as own_thread:
            return own_thread.submit(make).result()

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Sandboxes:
    """Call it to make a pod."""

    def __init__(self, plane):
        self.plane = plane
        self._ending = threading.Event()

    def __enter__(self):
        require_programs("ip", "nsenter", "bwrap", "ssh", "ssh-keygen", "sshd")
        require_command(["unshare", "--net", "true"], "making pods out of namespaces needs root")
        self.switch = Network()
        # With no hardware address of its own a bridge borrows a pod's, and DNS would fall silent when that pod ends.
        bridge = "link add switch address 02:79:00:00:00:fe up type bridge"
        self.switch.configure(bridge, f"address add {_DNS}/24 dev switch")
        self._dns = self.switch.socket(socket.SOCK_DGRAM)
        self._dns.bind((_DNS, 53))
        self._dns.settimeout(0.1)
        self._thread = threading.Thread(target=self._serve_names, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._thread.join()
        self._dns.close()
        self.switch.close()

    def __call__(self, pod, number):
        return Sandbox(self, pod, number)

    def _serve_names(self):
        while not self._ending.is_set():
            with contextlib.suppress(OSError):
                query, asker = self._dns.recvfrom(512)
                labels, end = [], 12
                while length := query[end]:
                    labels.append(query[end + 1 : end + 1 + length].decode())
                    end += 1 + length
                address = self._records().get(".".join(labels))
                answer = b""
                if address and query[end + 1 : end + 3] == b"\0\1":  # An IPv4 address is asked for.
                    answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
                head = struct.pack(">HHHHH", 0x8580 if address else 0x8583, 1, bool(answer), 0, 0)
                self._dns.sendto(query[:2] + head + query[12 : end + 5] + answer, asker)

    def _records(self):
        records = {}
        for each in self.plane.items("endpointslices", None):
            service = f"{each['metadata']['labels']['kubernetes.io/service-name']}.{each['metadata']['namespace']}"
            for endpoint in each["endpoints"] or ():
                if endpoint["conditions"]["ready"] and "hostname" in endpoint:
                    records[f"{endpoint['hostname']}.{service}.svc.{DOMAIN}"] = endpoint["addresses"][0]
        return records


class Sandbox:
    def __init__(self, runtime, pod, number):
        self._plane, self._spec, self._namespace = runtime.plane, pod["spec"], pod["metadata"]["namespace"]
        (self._container,) = self._spec["containers"]
        self._folder = Path(tempfile.mkdtemp(prefix="pod-", dir=self._plane.folder))
        self._process = self._first_process = None
        self.address = f"10.79.0.{number}"
        self._network = Network()
        runtime.switch.configure(
            f"link add pod{number} type veth peer name eth0 netns {self._network.pid}",
            f"link set pod{number} master switch up",
        )
        self._network.configure("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up")
        name, search = self._spec["hostname"], f"{self._namespace}.svc.{DOMAIN}"
        self._etc = {
            "hosts": f"127.0.0.1\tlocalhost\n{self.address}\t{name}.{self._spec['subdomain']}.{search}\t{name}\n",
            "resolv.conf": f"search {search} svc.{DOMAIN} {DOMAIN}\nnameserver {_DNS}\noptions ndots:5\n",
            "passwd": "root:*:0:0::/run/home:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n",
            "shadow": "",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        }
        for name, text in self._etc.items():
            (self._folder / name).write_text(text)
        (self._folder / "log").touch()
        self.refresh_volumes()

    def start(self):
        container, mounts = self._container, self._container["volumeMounts"]
        etc = [f"/etc/{name}" for name in self._etc]
        command = sandbox.bare_command(sys.prefix, [*etc, *(mount["mountPath"] for mount in mounts)])
        command += ["--hostname", self._spec["hostname"], "--as-pid-1", "--dir", "/run/home", "--cap-drop", "ALL"]
        for name in (*_CAPABILITIES, *container["securityContext"]["capabilities"]["add"]):
            command += ["--cap-add", f"CAP_{name}"]
        for path in etc:
            command += ["--bind", self._folder / Path(path).name, path]
        for mount in mounts:
            command += self._mount(mount)
        path = f"{sys.prefix}/bin:{_SYSTEM_PATH}" if container["image"] == IMAGE else _SYSTEM_PATH
        variables = {"PATH": path} | {each["name"]: each["value"] for each in container.get("env", ())}
        reader, writer = os.pipe()
        with open(reader) as news, open(self._folder / "log", "wb") as log:
            with open(writer, "w"):
                command = [*self._network.prefix, *command, "--info-fd", str(writer), "--", *container["command"]]
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self._process = subprocess.Popen(command, env=variables, pass_fds=[writer], **streams)
            self._forget_first_process()
            with contextlib.suppress(ValueError, ProcessLookupError):
                self._first_process = pidfd_open(json.load(news)["child-pid"])

    def poll(self):
        return self._process.poll()

    def is_ready(self):
        with self._network.socket() as probe:
            return probe.connect_ex((self.address, self._container["startupProbe"]["tcpSocket"]["port"])) == 0

    def log(self):
        return (self._folder / "log").read_text()

    def terminate(self):
        self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)

    def connect(self, port):
        inner = self._network.socket()
        if error := inner.connect_ex(("127.0.0.1", port)):
            inner.close()
            raise OSError(error, os.strerror(error))
        return inner

    def refresh_volumes(self):
        """As a kubelet does: each file is a link through `..data`, which is replaced."""
        for volume in self._spec["volumes"]:
            if kind := next((kind for kind in ("projected", "configMap", "secret") if kind in volume), None):
                folder = self._folder / "volumes" / volume["name"]
                folder.mkdir(parents=True, exist_ok=True)
                version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
                for source in volume[kind].get("sources", [volume]):
                    for name, data in self._files_of(source).items():
                        (version / name).write_bytes(data)
                        (version / name).chmod(volume[kind]["defaultMode"])
                        with contextlib.suppress(FileExistsError):
                            (folder / name).symlink_to(f"..data/{name}")
                (folder / "..next").symlink_to(version.name)
                (folder / "..next").replace(folder / "..data")

    def close(self):
        self.kill()
        if self._process:
            self._process.wait()
        self._forget_first_process()
        self._network.close()

    def _files_of(self, source):
        if "configMap" in source:
            return {
                key: text.encode() for key, text in self._get("configmaps", source["configMap"]["name"])["data"].items()
            }
        data = self._get("secrets", source["secret"].get("secretName") or source["secret"]["name"])["data"]
        return {item["path"]: base64.b64decode(data[item["key"]]) for item in source["secret"]["items"]}

    def _mount(self, mount):
        volume = next(each for each in self._spec["volumes"] if each["name"] == mount["name"])
        if "emptyDir" in volume:
            return ["--perms", "1777", "--size", volume["emptyDir"]["sizeLimit"], "--tmpfs", mount["mountPath"]]
        if "persistentVolumeClaim" in volume:
            name = self._get("persistentvolumeclaims", volume["persistentVolumeClaim"]["claimName"])["spec"][
                "volumeName"
            ]
            source = self._plane.request("GET", path_of("persistentvolumes", None, name))["spec"]["hostPath"]["path"]
            return ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        return ["--ro-bind", self._folder / "volumes" / mount["name"] / mount.get("subPath", ""), mount["mountPath"]]

    def _get(self, plural, name):
        return self._plane.request("GET", path_of(plural, self._namespace, name))

    def _signal(self, number):
        if self._first_process is not None:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(self._first_process, number)

    def _forget_first_process(self):
        if self._first_process is not None:
            os.close(self._first_process)
            self._first_process = None
