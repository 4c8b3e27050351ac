"""Runs the collectives of one process set: rounds, handles and the progress thread."""
