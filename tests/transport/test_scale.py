import pytest

from tests.transport.simulation import PARTS


@pytest.mark.parametrize("name", PARTS)
def test_no_cost_of_the_control_plane_grows_with_the_square_of_the_ranks(name):
    small, large = PARTS[name](256), PARTS[name](1024)
    # Four times the ranks. A logarithm may add a little to that, but a square would make it sixteen.
    assert large.calls < 6 * small.calls
    assert large.bytes <= 6 * small.bytes


def test_equal_posts_cost_the_same_traffic_at_any_size():
    assert PARTS["A round of equal posts"](1024).bytes == PARTS["A round of equal posts"](256).bytes
