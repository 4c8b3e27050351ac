"""Process 1 of a cluster: `first_process.py PIDFD`. When it ends, the kernel kills every other process of the cluster.

It ends when its input closes, or when the process behind PIDFD does, whose forks may still hold that input open.
"""

import select
import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans leave no zombies.
    print("ready", flush=True)
    select.select([sys.stdin, int(sys.argv[1])], [], [])
