"""What all bindings share: Horovod's signatures, their checks, handles and object collectives."""
