"""Scripts that run on a node. Its image may lack Halay, so each stands alone and needs only Python 3.8."""
