"""Logging in with the system's SSH client, and what to tell the user when that fails."""

import re
import shlex
import subprocess
from collections.abc import Mapping

from halay._launch.job import Destination

# Long enough for two lost packets, and short enough to report a dead host within 10 s.
_CONNECT_SECONDS = 7
_SETTINGS_SECONDS = 20
# No prompt can be answered. A jump host's client doesn't inherit BatchMode, and would open a window to ask.
CLIENT_VARIABLES = {"SSH_ASKPASS_REQUIRE": "never"}

_REACH = "Check that it is up, and that sshd listens there. Give another port with -p."
_KEY = (
    "A job cannot answer a password prompt. Install a key with `ssh-copy-id {login}`, "
    "name one with -i, or unlock yours with `ssh-add`."
)
# The first entry whose words are in the client's error output applies.
_PROBLEMS = (
    (
        ("IDENTIFICATION HAS CHANGED",),
        "its host key has changed",
        "If the host was reinstalled, remove the old key with `ssh-keygen -R {key_name}`.",
    ),
    (
        ("Host key verification failed",),
        "its host key is not known",
        "Your SSH config asks for known keys only. Add it: `ssh -o StrictHostKeyChecking=ask {login} true`.",
    ),
    (("UNPROTECTED PRIVATE KEY",), "others can read your private key", "Run `chmod 600` on it."),
    (("Permission denied (", "Too many authentication failures"), "it accepts none of your keys", _KEY),
    (
        ("Could not resolve hostname",),
        "its name is not known",
        "Check the spelling, or give its address in the host list or in ~/.ssh/config.",
    ),
    (("Connection refused",), "it refuses the connection", _REACH),
    (("timed out", "No route to host", "Network is unreachable"), "it does not answer", _REACH),
    (
        ("kex_exchange_identification",),
        "the server hung up",
        "A server or jump host may limit simultaneous logins: see MaxStartups in its sshd_config.",
    ),
    (("Bad configuration option", "Bad owner or permissions"), "your SSH config is not valid", "Correct it."),
)
# The client says this when its proxy gives up. A host that the lines before it name is then the jump host.
_PROXY_ENDED = "Connection closed by UNKNOWN port 65535"
_NAMED_HOST = re.compile(
    r"^(\S+)(?=: Permission denied \()|^ssh: (?:connect to host|Could not resolve hostname) (\S+?):? ", re.M
)
# known_hosts has neither aliases nor bare names for other ports.
_KEY_NAME = re.compile(r"Host key for (\S+) has changed")


def ssh_command(host: str, user: str | None = None, port: int | None = None, identity: str | None = None) -> list[str]:
    """The command that logs in to `host`. Append what its login shell is to run."""
    flags = login_flags(user, port, identity)
    return ["ssh", "-T", *batch_options(_configured_settings([*flags, host])), *flags, host]


def login_flags(user: str | None, port: int | None, identity: str | None) -> list[str]:
    given = (("-l", user), ("-p", port), ("-i", identity))
    return [word for flag, value in given if value for word in (flag, str(value))]


def batch_options(configured: Mapping[str, str]) -> list[str]:
    """The options for a login that nobody attends.

    They overrule the user's config only where it would ask or wait, or would not say why a login failed.
    """
    options = ["BatchMode=yes"]
    if configured.get("stricthostkeychecking") == "ask":
        options.append("StrictHostKeyChecking=accept-new")
    if configured.get("connecttimeout", "none") == "none":
        options.append(f"ConnectTimeout={_CONNECT_SECONDS}")
    if "remotecommand" in configured:
        options.append("RemoteCommand=none")
    if configured.get("loglevel") in ("SILENT", "QUIET", "FATAL"):
        options.append("LogLevel=ERROR")
    return [word for option in options for word in ("-o", option)]


def spell_login(host: Destination) -> str:
    """What a user would type after `ssh` or `ssh-copy-id` to get to the same account."""
    return (f"-p {host.port} " if host.port else "") + (f"{host.user}@{host.name}" if host.user else host.name)


def explain_ssh_failure(host: Destination, errors: str) -> tuple[str, str] | None:
    """The problem and its fix, if the client's error output shows a known one."""
    named = _NAMED_HOST.search(errors) if _PROXY_ENDED in errors else None
    jump_host = (named[1] or named[2]) if named else None
    key_name = match[1] if (match := _KEY_NAME.search(errors)) else host.name
    for signs, problem, fix in _PROBLEMS:
        if any(sign in errors for sign in signs):
            where = f"the login stops at the jump host {jump_host}: " if jump_host else ""
            return where + problem, fix.format(login=jump_host or spell_login(host), key_name=shlex.quote(key_name))
    return None


def _configured_settings(arguments: list[str]) -> dict[str, str]:
    """What the user's config files say about a host. The client contacts nobody for this."""
    try:
        answer = subprocess.run(
            ["ssh", "-G", *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SETTINGS_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):  # The login itself will say what is wrong.
        return {}
    return dict(line.partition(" ")[::2] for line in answer.stdout.decode(errors="replace").splitlines())
