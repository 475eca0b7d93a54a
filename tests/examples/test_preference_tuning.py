import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "preference_tuning.py"
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
PAIRS = [("Who is there?", "Me.", "Go away."), ("Why?", "It rains.", "No.")]


@pytest.mark.extras
def test_a_chat_model_learns_to_prefer_the_chosen_answers(tmp_path, monkeypatch, capsys):
    import tokenizers
    import torch
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(128)}, []))
    letters.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, chat_template=TEMPLATE
    )
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    records = [
        {
            "prompt": [{"role": "user", "content": question}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }
        for question, chosen, rejected in PAIRS
    ]

    def run(copies):
        path = tmp_path / "pairs.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records * copies))
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model"), str(path)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        found = re.findall(r"loss (\S+), margin before training (\S+)", capsys.readouterr().out)
        return [(float(loss), float(margin)) for loss, margin in found]

    def log_probability(record, answer):
        ids = torch.tensor(
            [tokenizer.apply_chat_template(record["prompt"] + record[answer])["input_ids"]]
        )
        labels, count = ids.clone(), len(record[answer][0]["content"]) + 1
        labels[0, :-count] = -100
        return -model(ids, labels=labels).loss.item() * count

    margins = [log_probability(r, "chosen") - log_probability(r, "rejected") for r in records]
    assert run(1) == [pytest.approx((math.log(2), sum(margins) / 2), abs=1e-3)]
    assert run(32)[-1][0] < math.log(2) - 1e-4
