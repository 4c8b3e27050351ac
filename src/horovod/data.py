raise ImportError(
    "horovod.data is not part of Halay: its loaders serve Horovod's Spark estimators, which are left out. "
    "Use your framework's loader, such as torch.utils.data.DataLoader with num_workers."
)
