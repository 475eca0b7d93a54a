import json

import shardloader.samplers as samplers


def test_every_output_recorded_from_gluonnlp_is_reproduced(public_data):
    records = json.loads((public_data / "gluonnlp_samplers.json").read_text())
    assert len(records) > 70
    for record in records:
        first, kwargs = record["first"], dict(record["kwargs"])
        if isinstance(first, list):
            first = [tuple(row) if isinstance(row, list) else row for row in first]
        if "bucket_scheme" in record:
            kwargs["bucket_scheme"] = getattr(samplers, record["bucket_scheme"])()
        sampler = getattr(samplers, record["sampler"])(first, **kwargs)
        items = [item.tolist() if hasattr(item, "tolist") else item for item in sampler]
        assert items == record["expected"], record
        assert len(sampler) == len(items)
