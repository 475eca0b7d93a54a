import json
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tuning.py"
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
CHAT = [{"role": "user", "content": "Who is there?"}, {"role": "assistant", "content": "Me."}]


@pytest.mark.extras
def test_a_chat_model_learns_from_the_loss_of_its_answers(tmp_path, monkeypatch, capsys):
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
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 200)

    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model"), str(tmp_path / "chats.jsonl")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    before, after = map(float, re.findall(r"loss (\d\S+)", capsys.readouterr().out))
    ids = torch.tensor([tokenizer.apply_chat_template(CHAT)["input_ids"]])
    labels = ids.clone()
    labels[0, : -len("Me.") - 1] = -100
    assert before == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-4)
    assert after < before
