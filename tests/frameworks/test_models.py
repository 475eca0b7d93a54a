import numpy as np
import pytest

import shardloader as sl


@pytest.mark.extras
def test_a_hugging_face_model_takes_a_batch_as_it_is(tmp_path):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    rows = [np.arange(1, length, dtype=np.uint16) for length in (4, 9, 6)]
    with sl.ShardWriter(tmp_path, ragged=["ids"]) as writer:
        writer.write_batch({"ids": rows})
    fields = {
        "input_ids": sl.Field("ids", dtype="int64", mask="attention_mask"),
        "labels": sl.Field("ids", dtype="int64", pad=-100),
    }
    (batch,) = sl.load(tmp_path, sl.Budget(64), fields=fields, output="torch")
    assert set(batch) == {"input_ids", "attention_mask", "labels"}

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)).eval()
    alone = [torch.from_numpy(row.astype(np.int64))[None] for row in rows]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    assert torch.isclose(model(**batch).loss, total / sum(len(row) - 1 for row in rows))
