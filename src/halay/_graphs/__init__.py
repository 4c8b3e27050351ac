"""Runs collectives for compiled graphs, which hand over an instruction and raw memory."""
