"""What must hold of a job of trainer.py."""

import itertools

from tests.elastic.trainer import replay


def finish(job, folder):
    """Stop the job, and check it against a single process. Returns the workers that finished, and the sizes."""
    (folder / "stop").touch()
    assert job.wait() == 0, job.output
    done = sorted(job.matching(event="done"), key=lambda event: event["rank"])
    assert [event["rank"] for event in done] == list(range(done[0]["size"]))
    for event in done:
        assert event["sizes"] == done[0]["sizes"] and event["weights"] == replay(event["sizes"])
        assert len({each["pid"] for each in job.matching(worker=event["worker"])}) == 1
    return [event["worker"] for event in done], [size for size, _ in itertools.groupby(done[0]["sizes"])]


def assert_no_step_was_repeated(job, worker):
    steps = [event["step"] for event in job.matching(event="step", worker=worker)]
    assert steps == list(range(steps[0], steps[-1] + 1))


def await_steps(job, size, count=3):
    """Enough for one to have been committed."""
    for _ in range(count):
        job.next_event(event="step", size=size, rank=0)
