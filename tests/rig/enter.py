"""`enter.py NAMESPACES COMMAND...` is nsenter, except that its caller can treat it as if it were the command.

Only a child can enter a pid namespace, so this process stays behind. It passes signals on, takes the command with it
when it is killed, and ends as the command ended. SIGSTOP alone cannot be passed on.
"""

import ctypes
import os
import resource
import signal
import sys

PR_SET_PDEATHSIG = 1
SI_KERNEL = 0x80
WATCHED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

libc = ctypes.CDLL(None, use_errno=True)


def enter(namespaces):
    folder = os.getcwd()
    handles = [os.open(f"{namespaces}/{kind}", os.O_RDONLY) for kind in ("net", "uts", "ipc", "pid", "mnt")]
    for handle in handles:
        if libc.setns(handle, 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {namespaces}")
    os.chdir(folder)


def original_environment():
    """Python adds LC_CTYPE to its own."""
    with open("/proc/self/environ", "rb") as file:
        return dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry)


def become(command, environment, mask):
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if not os.isatty(0):  # Otherwise a signal to the caller's group would arrive twice.
        os.setpgid(0, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(127)


def relay_signals(child):
    while True:
        received = signal.sigwaitinfo(WATCHED)
        if received.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
        elif received.si_code != SI_KERNEL:  # The terminal has signalled the child too.
            os.kill(child, received.si_signo)


def end_with(code):
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)


def main(namespaces, *command):
    environment = original_environment()
    enter(namespaces)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, WATCHED)
    child = os.fork()
    if not child:
        become(command, environment, mask)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # A pipe must close when the command closes it.
    end_with(relay_signals(child))


if __name__ == "__main__":
    main(*sys.argv[1:])
