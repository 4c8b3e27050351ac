from halay.keras.elastic import __getattr__ as __getattr__
