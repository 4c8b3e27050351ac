"""Tests of `halay bench`."""
