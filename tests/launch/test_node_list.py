import pytest

from halay._launch.job import LaunchError
from halay._launch.node_list import expand_counts, expand_node_list

pytest_plugins = ["tests.rig.fixtures"]


def test_lists():
    assert expand_node_list("x,n[1,2],b4-[09-10]") == ["x", "n1", "n2", "b4-09", "b4-10"]
    assert expand_node_list("r[1-2]n[09-10].test") == ["r1n09.test", "r1n10.test", "r2n09.test", "r2n10.test"]
    assert len(expand_node_list("r[1-100]n[1-1000]")) == 100_000
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


@pytest.mark.parametrize(
    "text",
    ["n[01-03,7]", "r[1-2]n[08-10]", "n[8-11]", "n[098-101],m", "a,b,a", "[1-3]", "n[0-2,00-01]", "a[1-2] b", "a,,b"],
)
def test_slurm_agrees(slurm, text):
    assert expand_node_list(text) == slurm.run(["scontrol", "show", "hostnames", text]).split()


@pytest.mark.parametrize("text", ["", ",", "n[1-", "n1]", "n[[1]]", "n[]", "n[3-1]", "n[a-c]", "n[1,]", "-n[1]", "a;b"])
def test_bad_lists_are_refused(text):
    with pytest.raises(LaunchError, match="is not a node list"):
        expand_node_list(text)


@pytest.mark.parametrize("text", ["n[0-100000]", "n[1-999999999999]", "n[1-999]" * 6, "a[1-60000],b[1-60000]"])
def test_a_list_past_the_limit_is_never_expanded(text):
    with pytest.raises(LaunchError, match="more than 100,000 hosts"):
        expand_node_list(text)
