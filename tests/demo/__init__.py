"""Tests of `halay demo`."""
