from halay._api.compression import Compressor, NoneCompressor
from halay.tensorflow._compression import Compression, FP16Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]
