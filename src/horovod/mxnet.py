raise ImportError(
    "Apache MXNet is retired, and Halay does not support it. Port the script to horovod.torch, horovod.tensorflow, "
    "horovod.keras or halay.jax, or keep running it with Horovod 0.28.1 in an environment of its own."
)
