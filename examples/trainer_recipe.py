"""Train a tiny language model with the Trainer of transformers, and resume from a checkpoint.

The task is made up: each row counts upwards.
"""

import tempfile

import numpy as np
import transformers

import shardloader as sl
from shardloader.huggingface import Trainer


def write_shards(folder, rows):
    rng = np.random.default_rng(rows)
    with sl.ShardWriter(folder, ragged=["ids"]) as writer:
        for start, length in rng.integers(2, 16, (rows, 2)):
            writer.write({"ids": np.arange(start, start + length, dtype=np.int32)})


def make_trainer(folder):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    args = transformers.TrainingArguments(
        f"{folder}/run", learning_rate=0.02, save_steps=30, disable_tqdm=True, report_to="none"
    )

    inputs, labels = sl.Field("ids", mask="attention_mask"), sl.Field("ids", pad=-100)
    fields = {"input_ids": inputs, "labels": labels}
    train = sl.load(f"{folder}/train", sl.Budget(256), fields=fields, shuffle=True)
    val = sl.load(f"{folder}/val", sl.Budget(256), fields=fields)
    return Trainer(transformers.LlamaForCausalLM(config), args, None, train, val)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_shards(f"{work}/train", 600)
        write_shards(f"{work}/val", 100)
        trainer = make_trainer(work)
        print(f"untrained: loss {trainer.evaluate()['eval_loss']:.6f}")
        trainer.train()
        print(f"unbroken: loss {trainer.evaluate()['eval_loss']:.6f}")
        trainer = make_trainer(work)
        trainer.train(resume_from_checkpoint=f"{work}/run/checkpoint-30")
        print(f"resumed: loss {trainer.evaluate()['eval_loss']:.6f}")
