"""Fine-tune a small chat model on its answers alone, with the Trainer of transformers.

    python examples/fine_tuning.py [MODEL [CHATS]]

MODEL is a folder or a name on the Hugging Face Hub. CHATS is a file of JSON lines, each with a list
of `messages`. Without it, the task is made up: adding two numbers.
"""

import json
import sys
import tempfile
from pathlib import Path

import transformers

import shardloader as sl
from shardloader.huggingface import Trainer


def write_chats(path):
    with open(path, "w") as file:
        for a, b in (divmod(number, 10) for number in range(100)):
            question = {"role": "user", "content": f"What is {a} + {b}?"}
            answer = {"role": "assistant", "content": f"Easy! That makes {a + b}."}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return path


def make_loaders(chats, name, out):
    shares = {"train": 0.9, "val": 0.1}
    sl.prepare(chats, out, chat="messages", tokenizer=name, max_length=512, split=shares)
    train = sl.load(out / "train", sl.Packed(512, 1), shuffle=True, batch_transform=sl.CausalLM())
    val = sl.load(out / "val", sl.Packed(512, 1), batch_transform=sl.CausalLM())
    return train, val


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as work:
        chats = sys.argv[2] if len(sys.argv) > 2 else write_chats(Path(work, "chats.jsonl"))
        train, val = make_loaders(chats, name, Path(work, "shards"))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        args = transformers.TrainingArguments(
            work, num_train_epochs=1, save_strategy="no", disable_tqdm=True, report_to="none"
        )
        trainer = Trainer(model, args, train_dataset=train, eval_dataset=val)
        print(f"before: loss {trainer.evaluate()['eval_loss']:.6f}")
        trainer.train()
        print(f"after: loss {trainer.evaluate()['eval_loss']:.6f}")
