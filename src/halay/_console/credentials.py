"""The console's token. It is kept in a file, so that an open page and a script go on working after a restart."""

import re
import secrets
import stat

from halay._cluster import files, store
from halay._cluster.errors import ClusterError

_TOKEN = re.compile(r"[\w-]{32,256}", re.ASCII)


def load_token() -> str:
    path = files.home() / "console-token"
    with store.whole_store():
        if not path.exists():
            files.replace(path, f"{secrets.token_hex(24)}\n")
        mode, token = path.stat().st_mode, path.read_bytes().decode(errors="replace").strip()
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ClusterError(f"Other users may have read the token in {path}. Delete the file, and a new one is made.")
    if not _TOKEN.fullmatch(token):
        raise ClusterError(f"{path} holds no token of 32 to 256 letters and digits. Delete it, and a new one is made.")
    return token
