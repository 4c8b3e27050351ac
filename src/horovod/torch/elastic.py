from halay.torch.elastic import __getattr__ as __getattr__
