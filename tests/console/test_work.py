"""A change runs in a process of its own, and its error must arrive whole."""

import asyncio

import pytest

from halay._cluster.errors import BadRequestError
from halay._cluster.kubernetes.api import RefusedError
from halay._console.work import Work


def change_that_raises(error):
    """The process imports no test module, so it gets the raise as text."""
    code = f"from {RefusedError.__module__} import *; from {BadRequestError.__module__} import *; raise {error}"
    return asyncio.run(Work().change(exec, code, {}))


def test_a_refusal_by_kubernetes_reaches_the_caller_and_the_terminal(capsys):
    with pytest.raises(RefusedError, match="^Kubernetes says: exceeded quota.$") as caught:
        change_that_raises("RefusedError(403, 'exceeded quota')")
    assert caught.value.status == 403 and "exceeded quota" in capsys.readouterr().err


def test_a_bad_request_keeps_its_field_and_its_two_texts(capsys):
    with pytest.raises(BadRequestError, match="^No. Add --yes.$") as caught:
        change_that_raises("BadRequestError('name', 'No.', command_hint='Add --yes.')")
    assert (caught.value.field, caught.value.text, capsys.readouterr().err) == ("name", "No.", "")
