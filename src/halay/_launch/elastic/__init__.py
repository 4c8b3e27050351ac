"""The launcher's side of an elastic job. It always has a switchboard, even on one host.

    switchboard -> director -> roster (workers and generations), slots (where there is room)

The director and all below it do no I/O.
"""
