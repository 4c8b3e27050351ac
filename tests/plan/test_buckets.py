"""The division of gradients into buckets."""

import pytest

from halay._config import NO_BUCKET_LIMIT
from halay._plan.buckets import divide

MiB = 1 << 20


@pytest.mark.parametrize(
    ("sizes", "kinds", "expected"),
    [
        ([], "", []),
        ([1000] * 50, "a" * 50, []),
        ([100 * MiB], "a", []),
        ([40, 80_000, 16 * MiB, 8192, 6 * MiB], "aaaaa", [[0, 1, 2]]),
        ([4 * MiB] * 16, "a" * 16, [[index, index + 1] for index in range(0, 14, 2)]),
        ([32 * MiB] * 99, "a" * 99, [[index] for index in range(98)]),
        ([2 * MiB] * 6, "abbaaa", [[1, 2], [0, 3]]),
    ],
)
def test_the_division(sizes, kinds, expected):
    assert divide(sizes, kinds, NO_BUCKET_LIMIT) == expected


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(0, []), (1, [[0], [1], [2], [3], [4]]), (100, [[0, 1], [2], [3]]), (160, [[0, 1, 2], [3]]), (MiB, [])],
)
def test_only_a_single_gradient_exceeds_the_limit(limit, expected):
    assert divide([40, 40, 40, 500, 40, 40], "aaaaaa", limit) == expected
