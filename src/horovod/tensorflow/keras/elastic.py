from halay.tensorflow.keras.elastic import __getattr__ as __getattr__
