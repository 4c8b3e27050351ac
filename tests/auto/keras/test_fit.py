"""The CNN's main test shares a job with the tape loops, in tests/auto/tensorflow."""

import numpy as np
import pytest

from tests.auto.tensorflow.jobs import KERAS_SCRIPTS, assert_divided, compare, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [2, 3])
def test_forms_of_fit(ranks):
    names = ["py_dataset", "generator", "several_steps_at_once", "on_batch", "own_train_step", "attention"]
    names.append("augmentation")
    targets = [KERAS_SCRIPTS / "functional.py", *(KERAS_SCRIPTS / f"forms.py:{name}" for name in names)]
    _, job = compare(targets, ranks, [KERAS_SCRIPTS / "forms.py:compiled"])
    assert "jit_compile was turned off" in job.output
    assert "Not split" not in job.output


@pytest.mark.parametrize("ranks", [2, 3])
def test_tf_keras(ranks):
    _, job = compare([KERAS_SCRIPTS / "cnn.py"], ranks, TF_USE_LEGACY_KERAS="1")
    assert "Not split" not in job.output


@pytest.mark.parametrize(("backend", "ranks"), [("jax", 2), ("jax", 3), ("torch", 2), ("torch", 3)])
def test_other_back_ends(backend, ranks):
    scripts = [KERAS_SCRIPTS / name for name in ("cnn.py", "functional.py")]
    fallbacks = [KERAS_SCRIPTS / f"fallbacks.py:{name}" for name in ("rows_that_mix", "different_labels")]
    plain, job = compare([], ranks, scripts + fallbacks, KERAS_BACKEND=backend)
    for name, checks in (("cnn.py", 4), ("functional.py", 2)):
        whole = [rows for rows in plain.rows[name] if rows > 1]
        shares = [-(-rows // ranks) for rows in whole]
        # A check makes one pass with all rows and one with this rank's.
        assert sum(rows in whole for rows in job.rows[name]) == checks
        assert sum(rows in shares for rows in job.rows[name]) == len(whole) + checks
    assert "depends on the other rows" in job.output
    assert "the ranks have different batches" in job.output


def test_mixed_precision():
    name = "forms.py:mixed_precision"
    plain, job = run([KERAS_SCRIPTS / name]), run([KERAS_SCRIPTS / name], 2)
    assert_divided(plain, job, name, 2)
    for expected, found in zip(plain.values[name][1:], job.values[name][1:], strict=True):  # All but the accuracy.
        np.testing.assert_allclose(found, expected, atol=3e-3)
