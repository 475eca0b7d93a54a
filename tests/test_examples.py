"""Each program in examples/ runs and learns. The demo and the one for MXNet are tested apart."""

import ast
import json
import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.extras

EXAMPLES = Path(__file__).parents[1] / "examples"
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"


@pytest.fixture
def run(run_with_frameworks, tmp_path):
    """Gives an example's output, and the losses in it."""

    def run(name, *arguments):
        output = run_with_frameworks(EXAMPLES / name, *arguments, cwd=tmp_path)
        return output, [float(loss) for loss in re.findall(r"loss (\d[\d.e-]*)", output)]

    return run


def test_the_torch_classifier_tells_the_topics_of_held_out_paragraphs(run):
    output, _ = run("torch_classifier.py")
    accuracy, commonest_class = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > 70 > 50 > commonest_class


def test_the_torch_classifier_takes_a_table_with_columns_of_other_names(run, tmp_path):
    rows = ['"Where is my card, please?",card', "I forgot my PIN.,pin"] * 100
    (tmp_path / "table.csv").write_text("\n".join(["query,intent", *rows]))
    output, _ = run("torch_classifier.py", "table.csv", "--text=query", "--label=intent")
    assert "accuracy 100.0% on 40 texts" in output


def test_the_jax_loop_learns_and_compiles_once_a_width(run):
    output, (first, _, last) = run("jax_loop.py")
    assert last < first / 2
    assert "compiled for [(64, 8), (64, 16), (64, 32)]" in output


def test_the_lightning_recipe_resumes_mid_epoch(run):
    output, losses = run("lightning_recipe.py")
    steps = re.findall(r"epoch (\d): .* over (\d+) steps", output)
    assert steps == [("0", "20"), ("1", "10"), ("1", "10"), ("2", "20")]
    assert losses[-1] < losses[0] / 2


def test_the_accelerate_recipe_resumes_to_the_same_losses(run):
    _, losses = run("accelerate_recipe.py")
    assert len(losses) == 6
    assert losses[:3] == losses[3:]


def test_the_trainer_recipe_learns_and_resumes_to_the_same_loss(run):
    output, (before, unbroken, resumed) = run("trainer_recipe.py")
    assert unbroken == resumed < before / 2, output


def test_ddp_killed_on_two_ranks_resumes_on_three_with_every_row_once(run):
    output, (before, after) = run("ddp_resume.py")
    assert "2 ranks: steps [12, 12], exit [-9, -9]" in output
    assert re.search(r"3 ranks: steps \[(\d+), \1, \1\], exit \[0, 0, 0\]", output)
    assert "2000 rows trained on, 2000 distinct, of 2000" in output
    assert after < before


def test_packed_attention_equals_attention_on_each_sequence(run):
    assert "each sequence alone: True" in run("packed_attention.py")[0]


def test_a_run_that_is_killed_on_2_ranks_and_resumed_on_1_and_4_has_the_same_losses(run):
    output, (first, last) = run("same_steps.py")
    assert "resumed, world size 2: 10 steps done, exit [-9, -9]" in output
    assert "resumed, world size 1: 22 steps done, exit [-9]" in output
    assert "resumed, world size 4: 30 steps done, exit [0, 0, 0, 0]" in output
    assert last < first / 2
    assert float(re.search(r"at most (\S+)", output)[1]) < 1e-5


def test_the_pretraining_example_learns_from_a_mix_that_changes(run):
    output, (first, _, last) = run("pretraining.py")
    _, half, whole = map(ast.literal_eval, re.findall(r"{.*}", output))
    assert last < first / 2
    assert (sum(half.values()), sum(whole.values())) == (30 * 512, 60 * 512)
    assert half["code"] / (30 * 512) == pytest.approx(1 / 4, abs=0.03)
    assert (whole["code"] - half["code"]) / (30 * 512) == pytest.approx(3 / 4, abs=0.03)


def test_a_model_learns_while_its_batches_and_lines_grow(capsys):
    example = runpy.run_path(str(EXAMPLES / "growing_batches.py"))
    lines = re.findall(r"step (\d+): loss (\S+) on (\d+) x \(2, (\d+)\)", capsys.readouterr().out)
    steps, losses, counts, lengths = np.array(lines, float).T.tolist()
    assert steps == [0, 10, 25, 29, 39]
    assert counts == [1, 2, 4, 4, 4]
    assert lengths == [32, 32, 32, 32, 128]
    assert losses[-1] < losses[0] / 2
    assert (example["checkpoint"]["step"], example["checkpoint"]["within"]) == (30, [])


def test_the_click_model_learns_from_balanced_rows_of_other_users(run):
    output, _ = run("tabular.py")
    share, accuracy = re.findall(r"(\d+)% clicks in training, accuracy (\S+)", output)[-1]
    assert 47 <= int(share) <= 53
    assert float(accuracy) > 0.93
    assert "users in both parts: 0" in output


@pytest.mark.parametrize("name", ["image_classifier.py", "speech_batches.py"])
def test_the_data_code_for_media_has_at_most_five_lines(name):
    source = (EXAMPLES / name).read_text()
    (data,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "data")
    assert data.end_lineno - data.lineno <= 5
    assert source.count("sl.") == ast.get_source_segment(source, data).count("sl.")


def test_the_image_classifier_learns(run):
    output, (first, _, last) = run("image_classifier.py")
    assert "['across', 'down']" in output
    assert last < first / 2


def test_speech_comes_in_batches_of_bounded_duration(run):
    output, _ = run("speech_batches.py")
    assert 25 < max(map(float, re.findall(r"clips in (\S+) s", output))) <= 30
    assert int(re.search(r"\n80 clips, (\d+)% padding", output)[1]) < 10


@pytest.fixture
def loss_of_answer(tmp_path):
    """Saves a tiny chat model as `model`. Gives its mean loss on a chat's last message."""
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

    def loss(chat):
        ids = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
        labels = ids.clone()
        labels[0, : -tokens_of_answer(chat)] = -100
        return model(ids, labels=labels).loss.item()

    return loss


def tokens_of_answer(chat):
    return len(chat[-1]["content"]) + 1  # its letters, and <|end|>


def says(role, content):
    return [{"role": role, "content": content}]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_chat_model_learns_from_the_loss_of_its_answers(run, loss_of_answer, tmp_path):
    chat = says("user", "Who is there?") + says("assistant", "Me.")
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": chat}] * 200)
    _, (before, after) = run("fine_tuning.py", tmp_path / "model", chats)
    assert before == pytest.approx(loss_of_answer(chat), abs=1e-4)
    assert after < before


def test_a_chat_model_learns_to_prefer_the_chosen_answers(run, loss_of_answer, tmp_path):
    pairs = [("Who is there?", "Me.", "Go away."), ("Why?", "It rains.", "No.")]
    records = [
        {
            "prompt": says("user", question),
            "chosen": says("assistant", chosen),
            "rejected": says("assistant", rejected),
        }
        for question, chosen, rejected in pairs
    ]

    def tune(copies):
        path = write_lines(tmp_path / "pairs.jsonl", records * copies)
        output, _ = run("preference_tuning.py", tmp_path / "model", path)
        found = re.findall(r"loss (\S+), margin before training (\S+)", output)
        return [(float(loss), float(margin)) for loss, margin in found]

    def log_probability(record, answer):
        chat = record["prompt"] + record[answer]
        return -loss_of_answer(chat) * tokens_of_answer(chat)

    margins = [log_probability(r, "chosen") - log_probability(r, "rejected") for r in records]
    assert tune(1) == [pytest.approx((math.log(2), sum(margins) / 2), abs=1e-3)]
    assert tune(32)[-1][0] < math.log(2) - 1e-4
