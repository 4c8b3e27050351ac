"""The official client, with plain JSON in and out, a time limit on each call, and errors that name their fix."""

import contextlib
import datetime
import email.utils
import json
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config, stream

from halay._cluster.errors import ClusterError
from halay._cluster.kubernetes.kubeconfig import Target
from halay._linux import memfd_create

Object = dict[str, Any]

_SECONDS = (10.0, 30.0)  # To connect, and for an answer.
_PAGE = 500
_GROUPS = {"StatefulSet": "AppsV1Api", "SelfSubjectAccessReview": "AuthorizationV1Api"}
# A server that is busy or being replaced must not fail a create that has waited for minutes.
_RETRIES = urllib3.Retry(
    total=3, connect=0, read=1, other=0, status_forcelist=(429, 502, 503, 504), backoff_factor=1, raise_on_status=False
)

_clients: dict[Target, Any] = {}  # A credential plugin can take a second to run.
_loading = threading.Lock()


class RefusedError(ClusterError):
    """The server knows who asks, and says no."""

    def __init__(self, status: int, said: str) -> None:
        self.status, self.said = status, said.rstrip(".")
        # Admission and quotas answer with 403 too.
        self.is_unauthorized = status == 403 and re.search(r'User ".*" cannot \w+ resource', said) is not None
        fix = "Ask its administrator for the permissions in docs/kubernetes.md." * self.is_unauthorized
        super().__init__(f"Kubernetes says: {self.said}. {fix}".strip())


class Api:
    """Kinds are spelt as in manifests, and lie in the target's namespace."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.now = datetime.datetime.now(datetime.UTC)  # By the server's clock, once it has answered.

    def get(self, kind: str, name: str) -> Object | None:
        with tolerating(404):
            return self._json("read_namespaced_{}", kind, name, self.target.namespace)
        return None

    def find(self, kind: str, **selectors: str) -> list[Object]:
        return self._pages("list_namespaced_{}", kind, self.target.namespace, **selectors)

    def find_everywhere(self, kind: str, **selectors: str) -> list[Object]:
        return self._pages("list_{}" if kind == "Node" else "list_{}_for_all_namespaces", kind, **selectors)

    def create(self, manifest: Object, *, dry_run: bool = False) -> Object:
        options = {"dry_run": "All"} if dry_run else {}
        return self._json("create_namespaced_{}", manifest["kind"], self.target.namespace, manifest, **options)

    def patch(self, kind: str, found: Object, changes: Object) -> None:
        """The uid makes it fail for another object that has taken the name meanwhile, as it does a delete."""
        metadata = changes.get("metadata", {}) | {"uid": found["metadata"]["uid"]}
        arguments = found["metadata"]["name"], self.target.namespace, changes | {"metadata": metadata}
        self._json("patch_namespaced_{}", kind, *arguments)

    def delete(self, kind: str, found: Object, **options: object) -> None:
        body = {"preconditions": {"uid": found["metadata"]["uid"]}, **options}
        with tolerating(404, 409):
            self._json("delete_namespaced_{}", kind, found["metadata"]["name"], self.target.namespace, body=body)

    def may(self, verb: str, resource: str) -> bool:
        """`resource` is spelt as in `statefulsets.apps` or `pods/log`."""
        whole, _, part = resource.partition("/")
        plural, _, group = whole.partition(".")
        asked = {"namespace": self.target.namespace, "verb": verb, "group": group, "resource": plural}
        review = {"spec": {"resourceAttributes": asked | {"subresource": part}}}
        return bool(self._json("create_{}", "SelfSubjectAccessReview", review)["status"]["allowed"])

    def log(self, pod: str, **options: object) -> str:
        return self._call("read_namespaced_{}_log", "Pod", pod, self.target.namespace, **options).decode(
            errors="replace"
        )

    def forward(self, pod: str, port: int) -> Any:
        """The client swaps a method of its own for this call, so no other thread may be using it."""
        connect = client.CoreV1Api(_client_for(self.target)).connect_get_namespaced_pod_portforward
        with self._explained():
            return stream.portforward(connect, pod, self.target.namespace, ports=str(port))

    def _pages(self, method: str, kind: str, *arguments: str, **selectors: str) -> list[Object]:
        items: list[Object] = []
        while True:
            page = self._json(method, kind, *arguments, limit=_PAGE, **selectors)
            items += page["items"] or ()
            if not page["metadata"].get("continue"):
                return items
            selectors["_continue"] = page["metadata"]["continue"]

    def _json(self, method: str, kind: str, *arguments: object, **options: object) -> Object:
        try:
            answer: Object = json.loads(self._call(method, kind, *arguments, **options))
        except json.JSONDecodeError:
            raise ClusterError(f"{self.target.server} is no Kubernetes API server. Check your kubeconfig.") from None
        return answer

    def _call(self, method: str, kind: str, *arguments: object, **options: object) -> bytes:
        name = method.format(re.sub(r"(?<!^)(?=[A-Z])", "_", kind).lower())

        def attempt() -> bytes:
            group = getattr(client, _GROUPS.get(kind, "CoreV1Api"))(_client_for(self.target))
            response = getattr(group, name)(*arguments, **options, _preload_content=False, _request_timeout=_SECONDS)
            with contextlib.suppress(KeyError, ValueError):
                self.now = email.utils.parsedate_to_datetime(response.headers["Date"])
            return bytes(response.data)

        with self._explained():
            try:
                return attempt()
            except client.ApiException as error:
                if error.status != 401:
                    raise
            _clients.pop(self.target, None)  # A token has expired, and the kubeconfig may yield a new one.
            return attempt()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (client.ApiException, urllib3.exceptions.HTTPError, OSError) as error:
            status, said = _understand(error)
            if status and status != 401 and "system:anonymous" not in said:
                raise RefusedError(status, said) from None
            _clients.pop(self.target, None)  # The user may repair the kubeconfig while a console runs.
            where = f"Kubernetes at {self.target.server}"
            if status:
                raise ClusterError(
                    f"{where} does not accept the credentials of the context {self.target.context}, which may have "
                    "expired. Log in again, or renew your kubeconfig."
                ) from None
            raise ClusterError(
                f"Cannot reach {where} ({said}). Check the network, and the context {self.target.context} of your "
                "kubeconfig."
            ) from None


@contextlib.contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status not in statuses:
            raise


def _understand(error: Exception) -> tuple[int, str]:
    """The HTTP status, which is 0 if there was no answer, and the reason."""
    if not isinstance(error, client.ApiException):
        cause = str(getattr(error, "reason", None) or error)
        return 0, re.sub(r"^(<.*?>|\w+\(.*?\)): ", "", cause)
    status, body = error.status or 0, error.body or str(error.reason)
    if refusal := re.match(r"Handshake status (\d+)(?:.*-\+-\+- b?'?(\{.*\}))?", str(error.reason), re.DOTALL):
        status, body = int(refusal[1]), (refusal[2] or refusal[0]).replace("\\\\", "\\")  # A WebSocket's, as a repr.
    text = body.decode(errors="replace") if isinstance(body, bytes) else body
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = json.loads(text)["message"]
    return status, " ".join(text.split())[:1000]


def _client_for(target: Target) -> Any:
    with _loading:
        if (found := _clients.get(target)) is None:
            found = _clients[target] = _load(target)
        return found


def _load(target: Target) -> Any:
    """The client writes keys to files that only an orderly exit removes, and `halay cluster exec` has none."""
    settings: Any = client.Configuration()
    with tempfile.TemporaryDirectory() as folder:
        try:
            config.load_kube_config(os.pathsep.join(target.files), target.context, settings, temp_file_path=folder)
        except Exception as error:  # It lets through whatever a login library or a malformed entry raises.
            raise ClusterError(
                f"Cannot use the context {target.context} of {', '.join(target.files)} ({error}). "
                "Log in again, or repair it."
            ) from None
        for field in ("ssl_ca_cert", "cert_file", "key_file"):
            if (path := getattr(settings, field)) and Path(path).is_relative_to(folder):
                descriptor = memfd_create(field)
                weakref.finalize(settings, os.close, descriptor)
                os.write(descriptor, Path(path).read_bytes())
                setattr(settings, field, f"/proc/self/fd/{descriptor}")
    settings.refresh_api_key_hook = None  # It would put those paths back.
    settings.retries = _RETRIES
    settings.connection_pool_maxsize = 16
    return client.ApiClient(settings)
