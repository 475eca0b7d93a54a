"""A profile in Chrome's trace format, which Perfetto opens."""

import os
from typing import Any

from shardloader.debug.profiling.events import EventLog
from shardloader.debug.profiling.report import Report


def chrome_trace(report: Report, log: EventLog) -> dict[str, Any]:
    def micros(time: float) -> float:
        return round((time - origin) * 1e6, 3)

    spans = sorted(log.spans, key=lambda span: (span.start, -span.seconds))
    # Workers may have begun a task before the profile did.
    origin = min(report.began, spans[0].start) if spans else report.began
    here = os.getpid()
    processes = {span.pid: span.process for span in spans if span.process} | {here: "trainer"}
    threads = {span.thread: span.process for span in spans if span.process and span.pid == here}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for pid, name in processes.items()
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": here, "tid": thread, "args": {"name": name}}
        for thread, name in threads.items()
    ]
    events += [
        {
            "ph": "X",
            "name": span.name,
            "pid": span.pid,
            "tid": span.thread,
            "ts": micros(span.start),
            "dur": round(span.seconds * 1e6, 3),
        }
        for span in spans
    ]
    events += [
        {
            "ph": "C",
            "name": f"{level.stage} {level.stats.name}",
            "pid": here,
            "ts": micros(time),
            "args": {"size": size},
        }
        for level in report.levels
        for time, size in level.points
    ]
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {"spans_dropped": log.spans_dropped},
    }
