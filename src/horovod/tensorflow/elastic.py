from halay.tensorflow.elastic import __getattr__ as __getattr__
