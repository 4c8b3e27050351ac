"""`--shard`: each rank keeps a piece of every large parameter, of its gradient and of its optimizer state.

The script holds `Spread` tensors, which behave as whole ones. An operation that needs the whole gathers it, and drops
it at once. That is FSDP's scheme, applied to operations and not to modules, so it asks nothing of the script's form.
"""


def install() -> None:
    # A script for another framework gets its refusal from this package too, and may not have PyTorch.
    from halay._auto.lockstep import lockstep
    from halay._auto.shard import compilers, gradients, loading, memory, parameters, saving

    lockstep.why_not_alone = (
        "With --shard each rank holds a part of the model, so all ranks must do the same things in the same order. "
        "Seed the script, and let step counts decide in place of the clock."
    )
    for part in (memory, parameters, gradients, saving, loading, compilers):
        part.install()
