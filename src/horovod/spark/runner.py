from halay.spark import run as run
from halay.spark import run_elastic as run_elastic
