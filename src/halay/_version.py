# Goes on from Horovod's last release, 0.28.1, because scripts compare `horovod.__version__` with such numbers.
VERSION = "0.29.0"
