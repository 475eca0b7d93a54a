"""Converts a released loader, which pickled its engine's own objects, into format version 1."""

from typing import Any

from shardloader import pickles


class Record:
    """Takes the attributes of an object whose class is gone."""


def upgraded_job(job: Any) -> Any:
    arguments = {**vars(job.options), **vars(job.context), "threads": False}
    learned = {"converter": arguments.pop("converter")}
    if hasattr(job, "corpus"):
        form, census = job.context.form, job.census
        arguments |= {"batches": form.recipe, "fields": form.fields, "index": form.index}
        arguments |= {"shuffle": job.shuffle, "window": job.window, "cache": job.cache}
        learned |= {"corpus": job.corpus, "schema": job.context.schema}
        learned["scan"] = census and (census.recipe, census.histograms)
    else:
        arguments |= {"file_sampler": job.file_sampler, "circle_length": job.circle_length}
        arguments["num_max_dataset_cached"] = job.most_cached
        if arguments["dataset_fn"] is pickles.find("default dataset_fn"):
            arguments["dataset_fn"] = None
        learned |= {"files": job.files, "sizes": job.sizes}
        learned |= {"orders": job._orders, "passes": job._passes}
    return pickles.rebuild("loader job", 1, None, arguments, pickles.dumps(learned))


def upgraded_loader(job: Any, position: Any) -> dict[str, Any]:
    """The state that `DatasetLoader.__setstate__` takes."""
    return {"job": upgraded_job(job), **vars(position)}


class _Portion:
    """Its last field, an ending, was always None in a pickle."""

    def __new__(cls, *fields: Any) -> Any:
        return pickles.find("Slice")(*fields[:6])
