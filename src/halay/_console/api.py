"""The calls of the HTTP API. A function's name is its operationId, and its docstring is in the OpenAPI document."""

from typing import Annotated

from fastapi import APIRouter, Query, Response, Security
from fastapi.security import HTTPBearer

from halay._cluster import images, jobs, model, operations
from halay._cluster.errors import BadRequestError
from halay._cluster.frameworks import FRAMEWORKS
from halay._cluster.jupyter import Lab, Labs
from halay._cluster.provider import get_provider
from halay._cluster.request import Request
from halay._cluster.summary import Summary, summarize
from halay._console import bodies
from halay._console.replies import Failure, reply
from halay._console.work import Work
from halay._errors import notice

PREFIX = "/api/v1"
# The catalogue names them as the command line does.
_FIELDS_OF_AN_IMAGE = {"image": "location", "framework": "frameworks"}


def make_router(work: Work, labs: Labs) -> APIRouter:
    router = APIRouter(
        prefix=PREFIX,
        dependencies=[Security(HTTPBearer(auto_error=False))],  # Only for the document: `Guard` checks the token.
        responses={"default": {"model": Failure, "description": "Why it was refused or has failed"}},
        generate_unique_id_function=lambda route: route.name,
    )
    _add_clusters(router, work)
    _add_jobs(router, work, labs)
    _add_catalogue(router, work)
    return router


def _add_clusters(router: APIRouter, work: Work) -> None:
    @router.get("/clusters", response_model=bodies.Clusters)
    async def list_clusters() -> Response:
        """All clusters, and why any others cannot be read."""
        statuses, problems = await work.call(operations.list_clusters)
        return reply(bodies.Clusters([summarize(status) for status in statuses], problems))

    @router.post("/clusters", response_model=Summary, status_code=201)
    async def create_cluster(body: bodies.NewCluster) -> Response:
        """Answers when the cluster runs. A failure leaves nothing behind."""
        return reply(summarize(await work.change(operations.create, Request(**body.model_dump()))), 201)

    @router.post("/dry-run", response_model=bodies.Text)
    async def dry_run(body: bodies.NewCluster) -> Response:
        """The manifests or commands that a create would use."""
        return reply(bodies.Text(await work.call(operations.dry_run, Request(**body.model_dump()))))

    @router.get("/clusters/{name}", response_model=Summary)
    async def show_cluster(name: str) -> Response:
        """The cluster and its nodes."""
        return reply(summarize(await work.call(operations.show, name)))

    @router.delete("/clusters/{name}", status_code=204)
    async def delete_cluster(name: str, force: bool = False) -> None:
        """Its home folder goes, and mounted storage stays. With `force`, it is forgotten even if its nodes stay."""
        await work.change(operations.delete, name, notice, force=force)

    @router.post("/clusters/{name}/scale", response_model=Summary)
    async def scale_cluster(name: str, body: bodies.NewSize) -> Response:
        """The launcher stays, and the last workers go first."""
        return reply(summarize(await work.change(operations.scale, name, body.nodes)))

    @router.post("/clusters/{name}/start", response_model=Summary)
    async def start_cluster(name: str) -> Response:
        """Start a stopped cluster, as after a reboot."""
        return reply(summarize(await work.change(operations.start, name)))

    @router.post("/clusters/{name}/stop", response_model=Summary)
    async def stop_cluster(name: str) -> Response:
        """Stop all nodes, and keep the cluster."""
        return reply(summarize(await work.change(operations.stop, name)))

    @router.get("/clusters/{name}/nodes/{node}/log", response_model=bodies.Text)
    async def show_node_log(name: str, node: str) -> Response:
        """What a node, given by its name or number, has said as it started and ended."""
        return reply(bodies.Text(await work.call(operations.log, name, node)))


def _add_jobs(router: APIRouter, work: Work, labs: Labs) -> None:
    @router.get("/clusters/{name}/job", response_model=bodies.LatestJob)
    async def show_job(name: str, offset: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """The newest job, with up to 256 KiB of its output: from the byte `offset`, or else the last."""
        return reply(bodies.LatestJob(await work.call(jobs.show_job, name, offset)))

    @router.post("/clusters/{name}/job", response_model=bodies.LatestJob, status_code=201)
    async def start_job(name: str, body: bodies.NewJob) -> Response:
        """Answers once the command has started. A cluster has one job at a time."""
        return reply(bodies.LatestJob(await work.call(jobs.start_job, name, body.command)), 201)

    @router.post("/clusters/{name}/job/stop", response_model=bodies.LatestJob)
    async def stop_job(name: str) -> Response:
        """Sends SIGTERM, and does not wait for the job's end. A second call kills it."""
        return reply(bodies.LatestJob(await work.call(jobs.stop_job, name)))

    @router.post("/clusters/{name}/jupyter", response_model=Lab)
    async def open_jupyter(name: str) -> Response:
        """Start JupyterLab unless it runs. It is then at http://HOST:port/lab?token=token, on the console's host."""
        return reply(await work.call(labs.open, name))


def _add_catalogue(router: APIRouter, work: Work) -> None:
    @router.get("/frameworks", response_model=bodies.Frameworks)
    async def list_frameworks() -> Response:
        """Those that a cluster can be set up for."""
        return reply(bodies.Frameworks([bodies.Framework(name, each.title) for name, each in FRAMEWORKS.items()]))

    @router.get("/images", response_model=bodies.Images)
    async def list_images(provider: str = "", framework: str = "") -> Response:
        """The catalogue, or the part of it that fits."""
        return reply(bodies.Images(list(map(_shown, await work.call(images.list_images, provider, framework)))))

    @router.post("/images", response_model=bodies.Image, status_code=201)
    async def add_image(body: bodies.NewImage) -> Response:
        """A local image is checked for its frameworks."""
        try:
            image = await work.call(images.add_image, body.name, body.location, body.provider, body.frameworks)
        except BadRequestError as error:
            raise BadRequestError(_FIELDS_OF_AN_IMAGE.get(error.field, error.field), error.text) from None
        return reply(_shown(image), 201)

    @router.delete("/images/{name}", status_code=204)
    async def remove_image(name: str) -> None:
        """Only from the catalogue. Clusters that use it keep it."""
        await work.call(images.remove_image, name)


def _shown(image: model.Image) -> bodies.Image:
    is_built_in = image in get_provider("local").built_in_images()
    return bodies.Image(image.name, image.provider, image.location, list(image.frameworks), is_built_in)
