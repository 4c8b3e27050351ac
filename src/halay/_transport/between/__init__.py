"""The transport of a process set that spans hosts.

Each host's first member is its leader. The others talk only to it, through shared memory. Leaders agree on a call
along a `tree` of connections, tell each other of faults through `alarms`, and move data over a `network`.
"""
