raise ImportError(
    "horovod.tensorflow.data is not part of Halay, which runs no data service. Start TensorFlow's own with "
    "tf.data.experimental.service, or give each rank its share with dataset.shard(hvd.size(), hvd.rank())."
)
