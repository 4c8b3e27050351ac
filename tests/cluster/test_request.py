from dataclasses import replace

import pytest

from halay._cluster.errors import BadRequestError
from halay._cluster.model import Image, Mount
from halay._cluster.provider import PROVIDERS
from halay._cluster.request import Request, check_choices, make_spec, spell_size


def spec_of(**fields):
    request = replace(Request("tthvd"), **fields)
    check_choices(request, PROVIDERS)
    return make_spec(request, Image("current", "local", "/opt/venv"))


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("name", ["", "A", "1a", "a-", "-a", "a_b", "a.b", "../a", "a b", "a\n", "é", "<b>", "$(id)", "a" * 41]),
        ("nodes", [0, -1, 1001]),
        ("gpus", [-1]),
        ("slots", [0, 4097]),
        ("provider", ["docker", ""]),
        ("framework", ["mxnet"]),
        ("shm_size", ["", "8", "1M", "-1G", "1e9", "65T", "8 gigs", "1,5G", "\u0668G"]),
        ("variables", [["A"], ["1A=2"], ["A;B=2"], ["A=\0"], ["A=\udcff"], ["PATH=/a:$PATH"], ["SHELL=zsh"]]),
        (
            "mounts",
            [[""], [":/a"], ["a:b"], ["a:/b:/c"], ["a:/b:rx"], ["a\n"], ["a:/"], ["a://etc"], ["a:/b/../usr/c"]],
        ),
        ("mounts", [["a:/tmp"], ["a:/tmp/.halay"], ["a:/tmp/.halay/data"]]),
        ("mounts", [["a", "b"], ["a:/data", "b:/data/"], ["a:/data/set", "b:/data"]]),
    ],
)
def test_refusal_names_the_field(field, values):
    for value in values:
        with pytest.raises(BadRequestError) as refusal:
            spec_of(**{field: value})
        assert refusal.value.field == field, value


def test_sizes():
    sizes = {"64m": 64 << 20, "8G": 8 << 30, "8Gi": 8 << 30, " 8 GiB ": 8 << 30, "8gb": 8 << 30, "1.5G": 1536 << 20}
    assert {text: spec_of(shm_size=text).shm_bytes for text in sizes} == sizes
    assert [spell_size(size) for size in (64 << 20, 1536 << 20, 2 << 40)] == ["64 MiB", "1536 MiB", "2 TiB"]


def test_mounts():
    assert spec_of(mounts=["my data:ro", "/srv:/data/", "~/sets:/data2:ro"]).mounts == [
        Mount("my data", "/workspace", read_only=True),
        Mount("/srv", "/data"),
        Mount("~/sets", "/data2", read_only=True),
    ]


def test_slots_follow_the_gpus():
    assert [spec_of().slots, spec_of(gpus=4).slots, spec_of(gpus=4, slots=1).slots] == [1, 4, 1]
