"""Adasum, which is no element-wise op, on top of any transport's other collectives. See docs/adasum.md."""
