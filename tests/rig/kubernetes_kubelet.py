"""A stand-in for the kubelets of a control plane's machines. It reports on pods as they do, and serves logs and
port-forwards behind the API server.

A runtime does the rest: `Pretence` runs nothing, and `kubernetes_pods.Sandboxes` runs each pod's command.
"""

import base64
import contextlib
import hashlib
import http.server
import select
import ssl
import threading
import time
import urllib.parse

from websocket import ABNF, frame_buffer

from tests.rig.kubernetes import path_of

IMAGE = "images.test/halay:1"
BARE_IMAGE = "images.test/bare:1"  # It has Python and OpenSSH, and no framework.
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Pretence:
    """A pod whose container is ready at once, and ends when it is told to."""

    def __init__(self, pod, number):
        self.address, self._pod, self._code = f"10.79.0.{number}", pod, None

    def start(self):
        self._code = 3 if self._pod["spec"]["containers"][0]["image"] == BARE_IMAGE else None

    def poll(self):
        return self._code

    def is_ready(self):
        return True

    def log(self):
        return "missing module:horovod\n" if self._code == 3 else f"{self._pod['metadata']['name']} is running\n"

    def terminate(self):
        self._code = 0

    def kill(self):
        self._code = 137

    def connect(self, port):
        raise ConnectionRefusedError(f"nothing listens on port {port}")

    def refresh_volumes(self):
        pass

    def close(self):
        pass


class Life:
    """A pod on its machine."""

    def __init__(self, pod, sandbox):
        self.sandbox, self.annotations = sandbox, pod["metadata"].get("annotations")
        self.restarts, self.last_end, self.last_log = 0, None, None
        self.reported, self.kill_at, self.restart_at = None, None, 0.0
        self.is_running = self.is_ready = False


class Kubelet:
    """`machines` gives the number of GPUs of each."""

    def __init__(self, plane, machines, runtime=Pretence):
        self._plane, self._machines, self._runtime = plane, machines, runtime
        self._lives, self._made = {}, 0
        self._ending, self._failure = threading.Event(), None
        self.lock = threading.RLock()  # While it is held, no pod changes.
        self.lost = set()  # Machines that report nothing.

    def __enter__(self):
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.kubelet = self
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._plane.certificate, self._plane.key)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        for name, gpus in self._machines.items():
            room = {"cpu": "8", "memory": "32Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
            status = {
                "capacity": room,
                "allocatable": room,
                "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
            }
            taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] * bool(gpus)
            self._plane.add("nodes", None, name, spec={"taints": taints}, status=status)
        serve = threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True)
        self._threads = [serve, threading.Thread(target=self._run, daemon=True)]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._server.shutdown()
        for thread in self._threads:
            thread.join()
        self._server.server_close()
        for name in self._machines:
            self._plane.request("DELETE", path_of("nodes", None, name))
        if self._failure:
            raise self._failure

    def life(self, namespace, name):
        with self.lock:
            return next(life for key, life in self._lives.items() if key[:2] == (namespace, name))

    def _run(self):
        try:
            while not self._ending.wait(0.1):
                with self.lock:
                    self._sync_all()
        except Exception as error:
            self._failure = error
        finally:
            for life in self._lives.values():
                life.sandbox.close()

    def _sync_all(self):
        pods = {
            (pod["metadata"]["namespace"], pod["metadata"]["name"], pod["metadata"]["uid"]): pod
            for pod in self._plane.items("pods", None)
            if pod["spec"].get("nodeName") in self._machines
        }
        for key in self._lives.keys() - pods.keys():
            self._lives.pop(key).sandbox.close()
        for key, pod in pods.items():
            if pod["spec"]["nodeName"] not in self.lost:
                if key not in self._lives:
                    self._made += 1
                    self._lives[key] = Life(pod, self._runtime(pod, self._made))
                self._sync(pod, self._lives[key])

    def _sync(self, pod, life):
        metadata, container = pod["metadata"], pod["spec"]["containers"][0]
        path = path_of("pods", metadata["namespace"], metadata["name"])
        if life.is_running and (code := life.sandbox.poll()) is not None:
            life.last_log = life.sandbox.log()
            life.last_end = {"exitCode": code, "reason": "Error", "message": life.last_log[-2048:]}
            life.is_running = life.is_ready = False
            life.restart_at = time.monotonic() + 10 * life.restarts  # The first restart is at once.
        if "deletionTimestamp" in metadata:
            if not life.is_running:
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
                self._plane.request("DELETE", path, options, tolerated=(404, 409))
            elif life.kill_at is None:
                life.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
                life.sandbox.terminate()
            elif time.monotonic() > life.kill_at:
                life.sandbox.kill()
            return
        # A real kubelet also does so every minute or two, which nothing may rely on.
        if metadata.get("annotations") != life.annotations:
            life.annotations = metadata.get("annotations")
            life.sandbox.refresh_volumes()
        can_pull = container["image"] in (IMAGE, BARE_IMAGE)
        if life.is_running:
            life.is_ready = life.is_ready or life.sandbox.is_ready()
        elif can_pull and time.monotonic() > life.restart_at:
            life.sandbox.start()
            life.is_running, life.restarts = True, life.restarts + bool(life.last_end)
        waiting = {"reason": "CrashLoopBackOff"} if can_pull else {"reason": "ErrImagePull", "message": "not found"}
        own = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": life.restarts}
        own |= {"ready": life.is_ready, "state": {"running": {}} if life.is_running else {"waiting": waiting}}
        own |= {"lastState": {"terminated": life.last_end} if life.last_end else {}}
        status = {
            "phase": "Running" if can_pull else "Pending",
            "podIP": life.sandbox.address,
            "podIPs": [{"ip": life.sandbox.address}],
            "conditions": [{"type": kind, "status": str(life.is_ready)} for kind in ("Ready", "ContainersReady")],
            "containerStatuses": [own],
        }
        if status != life.reported:
            life.reported = status
            change = {"metadata": {"uid": metadata["uid"]}, "status": status}
            self._plane.request("PATCH", f"{path}/status", change, tolerated=(404, 409, 422))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        action, namespace, name = url.path.split("/")[1:4]
        query = dict(urllib.parse.parse_qsl(url.query))
        life = self.server.kubelet.life(namespace, name)
        if action == "portForward":
            return self._forward(life.sandbox, int(query["port"]))
        text = life.last_log if query.get("previous") == "true" else life.sandbox.log()
        body = ("no such container" if text is None else text).encode()
        self.send_response(400 if text is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    def _forward(self, sandbox, port):
        """Channel 0 has the data and channel 1 errors. Each begins with the port."""
        self.close_connection = True
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
        self.end_headers()
        for channel in (b"\0", b"\1"):
            self._send(channel + port.to_bytes(2, "little"))
        try:
            inner = sandbox.connect(port)
        except OSError as error:
            return self._send(f"\1error forwarding port {port}: {error}".encode())
        with inner, contextlib.suppress(OSError, EOFError):
            self._relay(inner)
            self._send((1000).to_bytes(2), ABNF.OPCODE_CLOSE)

    def _relay(self, inner):
        """In one thread, since two cannot share a TLS socket."""
        frames = frame_buffer(self._receive, True)
        while True:
            ready = (
                [self.connection] if self.connection.pending() else select.select([self.connection, inner], [], [])[0]
            )
            if self.connection in ready:
                if (frame := frames.recv_frame()).opcode == ABNF.OPCODE_CLOSE:
                    return
                inner.sendall(frame.data[1:])
            if inner in ready:
                if not (data := inner.recv(1 << 15)):
                    return
                self._send(b"\0" + data)

    def _receive(self, size):
        if not (data := self.connection.recv(size)):
            raise EOFError
        return data

    def _send(self, data, opcode=ABNF.OPCODE_BINARY):
        self.connection.sendall(ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format())
