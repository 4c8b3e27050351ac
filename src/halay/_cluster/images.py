"""The catalogue of images: the user's own, and after them those that a provider brings."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from halay._cluster import files, store
from halay._cluster.errors import BadRequestError, NotFoundError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.model import Image
from halay._cluster.provider import PROVIDERS, get_provider
from halay._cluster.request import check_among

_NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)


def list_images(provider: str = "", framework: str = "") -> list[Image]:
    check_among("provider", provider or "local", PROVIDERS)
    check_among("framework", framework or "horovod", FRAMEWORKS)
    built_in = get_provider("local").built_in_images() if provider in ("", "local") else []
    return [
        image
        for image in _read() + built_in
        if provider in ("", image.provider) and framework in ("", *image.frameworks)
    ]


def add_image(name: str, location: str, provider: str = "local", frameworks: Sequence[str] = ()) -> Image:
    if not _NAME.fullmatch(name):
        raise BadRequestError("name", f"{name[:80]!r} cannot name an image. Use up to 63 letters, digits and . _ -")
    check_among("provider", provider, PROVIDERS)
    for framework in frameworks:
        check_among("framework", framework, FRAMEWORKS)
    image = get_provider(provider).make_image(name, location, frameworks)
    with store.whole_store():
        if any(other.name == name for other in list_images()):
            raise BadRequestError("name", f"There is an image named {name} already. Choose another name, or remove it.")
        _write([*_read(), image])
    return image


def remove_image(name: str) -> None:
    """Only from the catalogue. Clusters that use it keep it."""
    with store.whole_store():
        images = _read()
        if all(image.name != name for image in images):
            raise NotFoundError(
                f"You have added no image named {name[:80]!r}.", command_hint="`halay cluster images` shows all."
            )
        _write([image for image in images if image.name != name])


def find_image(wish: str, provider: str, framework: str) -> Image:
    """`wish` is a name in the catalogue, a location, or empty for the one that comes with the provider or else fits."""
    if "/" in wish or ":" in wish:
        return get_provider(provider).make_image(wish, wish, ())
    known = list_images(provider)
    if wish:
        found = [image for image in known if image.name == wish]
    else:
        built_in = get_provider(provider).built_in_images()
        found = [image for image in built_in + known if framework in image.frameworks] or built_in
    if not found:
        what = f"named {wish[:80]!r}" if wish else f"with {FRAMEWORKS[framework].title}"
        others = f"It has {', '.join(image.name for image in known)}. " * bool(known)
        raise BadRequestError(
            "image",
            f"The catalogue has no {provider} image {what}. {others}Add one.",
            command_hint=f"Run `halay cluster images add NAME LOCATION --provider {provider}`.",
        )
    return found[0]


def _path() -> Path:
    return files.home() / "images.json"


def _read() -> list[Image]:
    try:
        with files.reading_versioned(_path()) as fields:
            return [Image(**image) for image in fields["images"]]
    except FileNotFoundError:
        return []


def _write(images: Sequence[Image]) -> None:
    files.write_versioned(_path(), {"images": [dataclasses.asdict(image) for image in images]})
