"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler.

It has no machines. `kubernetes_kubelet.py` stands in for them.
"""

import base64
import contextlib
import json
import secrets
import socket
import subprocess

import urllib3

from tests.requirements import require_programs
from tests.rig.cluster import wait_until

USERS = ("admin", "limited", "stranger")  # Only the first has any permissions.
_CONTROLLERS = "statefulset,garbagecollector,serviceaccount,resourcequota,endpointslice"


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.certificate, self.key = folder / "server.crt", folder / "server.key"
        self._tokens = {user: secrets.token_hex(16) for user in USERS}
        self._processes = {}

    def __enter__(self):
        require_programs("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl", "setpriv")
        try:
            self._boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def kubeconfig(self, user="admin", namespace="default", *, server=None, credentials=None):
        """Its one context is named `rig`."""
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        cluster = {"server": server or self.server, "certificate-authority-data": authority}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "rig",
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": user, "namespace": namespace}}],
            "clusters": [{"name": "rig", "cluster": cluster}],
            "users": [{"name": user, "user": credentials or {"token": self._tokens[user]}}],
        }

    def request(self, method, path, body=None, *, tolerated=()):
        """As the administrator, and not through the code under test. A tolerated status gives None."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._tokens['admin']}", "Content-Type": kind}
        body = None if body is None else json.dumps(body)
        answer = self._pool.request(method, self.server + path, body=body, headers=headers)
        if answer.status in tolerated:
            return None
        if answer.status >= 300:
            raise RuntimeError(f"{method} {path}: {answer.status} {answer.data.decode()}")
        return json.loads(answer.data)

    def items(self, plural, namespace):
        return self.request("GET", path_of(plural, namespace))["items"]

    def add(self, plural, namespace, name, **fields):
        fields["metadata"] = {"name": name, **fields.get("metadata", {})}
        return self.request("POST", path_of(plural, namespace), fields)

    def add_namespace(self, name, labels=None):
        self.add("namespaces", None, name, metadata={"labels": labels})
        wait_until(lambda: self.items("serviceaccounts", name), "the default service account")

    def add_claim(self, namespace, name, mode="ReadWriteMany"):
        """It is bound, to a volume of the same name."""
        size, volume = {"storage": "1Gi"}, f"{namespace}-{name}"
        backing = {"accessModes": [mode], "capacity": size, "hostPath": {"path": str(self.folder / volume)}}
        self.add("persistentvolumes", None, volume, spec=backing)
        spec = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": volume}
        metadata = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        self.add("persistentvolumeclaims", namespace, name, metadata=metadata, spec=spec)
        (self.folder / volume).mkdir()
        return self.folder / volume

    def _boot(self):
        subject = ["-subj", "/CN=rig.test", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"]
        make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        subprocess.run(
            [*make, *subject, "-keyout", self.key, "-out", self.certificate], check=True, capture_output=True
        )
        groups = {"admin": ",system:masters"}
        lines = [f"{token},{user},{user}{groups.get(user, '')}\n" for user, token in self._tokens.items()]
        (self.folder / "tokens").write_text("".join(lines))
        store, peer, port = _free_ports(3)
        self.server = f"https://127.0.0.1:{port}"
        self._pool = urllib3.PoolManager(ca_certs=str(self.certificate), timeout=60, retries=False, maxsize=8)
        self._start(
            "etcd",
            "--data-dir=etcd",
            *(f"--{flag}-client-urls=http://127.0.0.1:{store}" for flag in ("listen", "advertise")),
            *(f"--{flag}-peer-urls=http://127.0.0.1:{peer}" for flag in ("listen", "initial-advertise")),
            f"--initial-cluster=default=http://127.0.0.1:{peer}",
            "--heartbeat-interval=10",
            "--election-timeout=100",
        )
        wait_until(lambda: self._are_alive() and _listens(store), "etcd")
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # It refuses loopback.
            f"--secure-port={port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--client-ca-file={self.certificate}",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--service-account-issuer=https://rig.test",
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={self.key}",
            "--disable-admission-plugins=TaintNodesByCondition",  # No controller here would lift the taint.
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_until(lambda: self._are_alive() and self._is_ready(), "the API server", 180)
        (self.folder / "kubeconfig").write_text(json.dumps(self.kubeconfig()))
        common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-controller-manager", *common, f"--controllers={_CONTROLLERS}")
        self._start("kube-scheduler", *common)

    def _start(self, program, *flags):
        with open(self.folder / f"{program}.log", "wb") as log:
            command = ["setpriv", "--pdeathsig=KILL", program, *flags]
            self._processes[program] = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _are_alive(self):
        for program, process in self._processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"{program} has ended:\n{(self.folder / f'{program}.log').read_text()[-3000:]}")
        return True

    def _is_ready(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            headers = {"Authorization": f"Bearer {self._tokens['admin']}"}
            return self._pool.request("GET", f"{self.server}/readyz", headers=headers).status == 200
        return False


def path_of(plural, namespace=None, name=None):
    groups = {"statefulsets": "apps", "endpointslices": "discovery.k8s.io"}
    groups |= dict.fromkeys(("roles", "rolebindings"), "rbac.authorization.k8s.io")
    parts = [f"apis/{groups[plural]}" if plural in groups else "api", "v1", namespace and f"namespaces/{namespace}"]
    return "/" + "/".join(filter(None, [*parts, plural, name]))


def _free_ports(count):
    """Below those that the kernel hands out, so that no connection takes one before its server has started."""
    ports = set()
    while len(ports) < count:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(9000))) as probe,
        ):
            ports.add(probe.getsockname()[1])
    return ports


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
