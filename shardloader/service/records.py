"""The service's messages as plain data, for the work folder and for pickled pipes, and back.

A named tuple is stored as a tuple and a dataclass as a dict, so the order of the one's fields and
the names of the other's are a stored format. A new field goes last, and has a default.
"""

from dataclasses import is_dataclass
from typing import Any

from shardloader.plan.position import Fingerprint
from shardloader.plan.ranks import RankInfo
from shardloader.service.actors.jobs import JobState, ServiceJob
from shardloader.service.messages import Dataset, Description, Piece, Plan
from shardloader.service.payloads import Payload


def record_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(record_of, value))
    if isinstance(value, list):
        return list(map(record_of, value))
    if is_dataclass(value) or isinstance(value, dict):
        entries = value if isinstance(value, dict) else vars(value)
        return {key: record_of(part) for key, part in entries.items()}
    return value


def read_description(record: Any) -> Description:
    about = Description(*record)
    return about._replace(
        element_spec=Payload(*record[1]),
        fingerprint=Fingerprint(**record[3]),
        place=about.place and RankInfo(*about.place),
    )


def read_dataset(record: Any) -> Dataset:
    description, pipe, *others = record
    return Dataset(read_description(description), Payload(*pipe), *others)


def read_job(record: Any) -> ServiceJob:
    pieces, *others = record["plan"]
    plan = Plan([Piece(*piece) for piece in pieces], *others)
    return ServiceJob(**{**record, "plan": plan, "state": read_job_state(record["state"])})


def read_job_state(record: Any) -> JobState:
    readers = {
        reader: {ticket: Piece(*piece) for ticket, piece in held.items()}
        for reader, held in record["readers"].items()
    }
    return JobState(record["next"], [Piece(*piece) for piece in record["loose"]], readers)
