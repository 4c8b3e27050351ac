"""Sends and receives between two members of a process set. They bypass its rounds.

courier (threads, waits) -> mailroom (moves bytes over links) -> unmatched (pairs messages with receives)
                         -> switch (makes links), losses, callbacks
"""
