import pytest

from tests.launch.drivers import drive, environment_inside, require_modules


@pytest.mark.parametrize("hosts", [None, pytest.param("node1.test,node2.test", marks=pytest.mark.slow)])
def test_a_kernel_shows_output_results_and_the_failing_line_and_can_be_interrupted(cluster, hosts):
    require_modules("ipykernel", "jupyter_client")
    drive(cluster, None, "tests.launch.notebook.session", hosts, environment=environment_inside())
