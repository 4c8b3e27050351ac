"""Runs the calls of one process set. Start reading at engine.py."""
