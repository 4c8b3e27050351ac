import typing as _typing

if _typing.TYPE_CHECKING:
    from halay.tensorflow import *  # noqa: F403
else:
    import halay.tensorflow as _binding
    from halay.tensorflow import __all__, __getattr__  # noqa: F401

    # `import *` would load SyncBatchNormalization, and with it a Keras that the script may not have chosen yet.
    globals().update((name, value) for name, value in vars(_binding).items() if name in __all__)
