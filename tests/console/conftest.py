"""Each test has a console and a HALAY_HOME of its own. The rig ends whatever the test leaves running."""

import pytest

from tests.console.browser import open_page
from tests.console.server import Console
from tests.requirements import require_programs


@pytest.fixture
def unstarted(cluster, tmp_path):
    require_programs("bwrap")
    console = Console(cluster, tmp_path)
    yield console
    console.close()
    assert "Traceback" not in console.errors, console.errors


@pytest.fixture
def console(unstarted):
    return unstarted.start()


@pytest.fixture
def page(console, tmp_path):
    """It has yet to sign in."""
    with open_page(console, tmp_path) as page:
        yield page
