from halay import run as run
