"""What the Keras bindings share. Nothing here imports a framework: each binding passes in a `Backend`."""
