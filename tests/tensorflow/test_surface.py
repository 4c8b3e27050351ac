"""What the import needs, and the private API that the binding rests on."""

import subprocess
import sys

import tensorflow as tf

import halay.tensorflow as hvd
from halay.tensorflow import _compat


def test_what_is_missing_says_so():
    code = "import sys; sys.modules['tensorflow'] = None; import horovod.tensorflow"
    assert (
        "pip install tensorflow" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_the_import_needs_no_other_framework_and_leaves_tensorflow_configurable():
    code = """if True:
        import sys
        sys.modules.update(torch=None, jax=None)
        import tensorflow as tf, horovod.tensorflow as hvd
        hvd.init()
        tf.config.threading.set_inter_op_parallelism_threads(3)
        print(float(tf.function(hvd.allreduce, jit_compile=True)(tf.constant(2.0))))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "2.0\n", result.stderr


def test_how_a_graph_is_told_apart():
    seen = []

    def look():
        graphs = _compat.enclosing_graphs()
        seen.append(([_compat.keeps_program_order(graph) for graph in graphs], _compat.is_compiling()))
        return tf.constant(True)

    tf.function(look)()
    tf.function(lambda: tf.function(look)(), jit_compile=True)()
    tf.compat.v1.wrap_function(look, [])
    with tf.Graph().as_default():
        tf.function(look)()
    assert seen == [([True], False), ([True, True], True), ([False], False), ([True, False], False)]


def test_only_unnamed_ops_keep_program_order():
    hvd.init()
    function = tf.function(lambda: [hvd.allreduce(1.0, name=name) for name in (None, "a", None)])
    first, named, last = (op for op in function.get_concrete_function().graph.get_operations() if "Halay" in op.type)
    hvd.shutdown()
    assert (named.control_inputs, last.control_inputs) == ([], [first])


def test_autograph_leaves_our_functions_alone():
    from tensorflow.python.autograph.impl.conversion import is_allowlisted

    assert is_allowlisted(hvd.allreduce) and not is_allowlisted(test_autograph_leaves_our_functions_alone)
