"""The HTTP API is that of docs/commands.md, no more and no fewer."""

import pytest
from fastapi import FastAPI

from halay._console import api
from tests.surface import pages


@pytest.fixture(scope="module")
def document():
    app = FastAPI()
    app.include_router(api.make_router(work=None, labs=None))
    return app.openapi()


def object_in(part):
    return [each["schema"]["$ref"].rpartition("/")[2] for each in part.get("content", {}).values()]


def test_the_calls(document):
    found = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            query = "&".join(each["name"] for each in operation.get("parameters", ()) if each["in"] == "query")
            call = f"{method.upper()} {path.removeprefix('/api/v1')}?{query}".removesuffix("?")
            (answer,) = (answer for status, answer in operation["responses"].items() if status.startswith("2"))
            found[call] = [object_in(operation.get("requestBody", {})), object_in(answer)]
    listed = pages.rows(pages.section("commands.md", "Calls"))
    assert found == {call.strip("`"): list(map(pages.spans, objects)) for call, *objects in listed}


def test_the_objects(document):
    schemas = document["components"]["schemas"]
    found = {name: set(schema["properties"]) for name, schema in schemas.items() if "properties" in schema}
    listed = pages.rows(pages.section("commands.md", "Objects"), "Object")
    assert found == {name.strip("`"): set(pages.spans(fields)) for name, fields in listed}
