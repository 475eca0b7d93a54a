"""The loss that the Trainer computes from a loader: packed documents, labels and collators."""

from types import SimpleNamespace

import numpy as np
import pytest

import shardloader as sl

pytestmark = pytest.mark.extras
ROWS = [np.random.default_rng(n).integers(3, 50, n).tolist() for n in (5, 2, 9, 4, 7)]
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
FIELDS = {"input_ids": sl.Field("ids", mask="attention_mask"), "labels": "ids"}


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def model(hf):
    def model(kind="llama", **options):
        hf.set_seed(0)
        options = {"vocab_size": 64, "intermediate_size": 32, "num_key_value_heads": 2} | options
        config = hf.AutoConfig.for_model(kind, **SIZES, **options)
        return hf.AutoModelForCausalLM.from_config(config)

    return model


@pytest.fixture
def trainer(hf, tmp_path):
    from shardloader.huggingface import Trainer

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = hf.TrainingArguments(tmp_path, use_cpu=True, num_train_epochs=1, **quiet)
    return lambda model, **options: Trainer(model, args, **options)


def load(recipe, source=None, **options):
    return sl.load(source or {"ids": ROWS}, recipe, **options)


def one_by_one(model):
    import torch

    lines = [torch.tensor([row]) for row in ROWS]
    total = sum(model.eval()(input_ids=x, labels=x).loss.item() * (x.shape[1] - 1) for x in lines)
    return pytest.approx(total / sum(len(row) - 1 for row in ROWS), abs=1e-4)


def test_the_evaluation_loss_is_the_mean_over_tokens_with_every_recipe(hf, model, trainer):
    text = model(initializer_range=0.3).config
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, intermediate_size=32, **SIZES)
    config = hf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=63)
    # Llava takes `use_cache` only through **kwargs.
    llava, stored = hf.LlavaForConditionalGeneration(config), {"input_ids": ROWS, "labels": ROWS}
    items = [{"input_ids": row, "labels": row} for row in ROWS]
    left = {"input_ids": sl.Field(pad_side="left"), "labels": "labels"}
    loaders = [
        load(2, fields=FIELDS),
        load(sl.Budget(12), stored),
        load(sl.Rows(3, last="pad"), stored),
        load(2, items, workers=0),
        load(sl.Packed(10, 2), batch_transform=sl.CausalLM()),
        load(sl.Concat(27, 1), batch_transform=sl.CausalLM()),
        load(2, batch_transform=sl.CausalLM(flatten=True)),
        load(2, stored, collate_fn=hf.DataCollatorWithFlattening(), workers=0),
    ]
    expected, run = one_by_one(llava), trainer(llava)
    assert [run.evaluate(loader)["eval_loss"] for loader in loaders] == [expected] * 8
    for source in (stored, items):
        (batch,) = run.get_eval_dataloader(load(5, source, fields=left, workers=0))
        assert batch["labels"][1].tolist() == [-100] * 7 + ROWS[1]
        assert batch["attention_mask"][1].tolist() == [0] * 7 + [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_models_that_join_packed_documents_are_told_from_those_that_do_not(model, dtype):
    import torch

    from shardloader.huggingface import check_packing

    def made(kind, **options):
        return model(kind, initializer_range=0.2, **options).to(getattr(torch, dtype))

    flat = next(iter(load(2, batch_transform=sl.CausalLM(flatten=True))))
    for kind in ("llama", "gpt2", "mixtral"):
        check_packing(apart := made(kind).train())
        check_packing(apart, flat)
        assert all(module.training for module in apart.modules())
    for joins in (made("bloom"), made("lfm2", layer_types=["full_attention", "conv"])):
        with pytest.raises(sl.ConfigError, match="does not keep packed documents apart"):
            check_packing(joins)
        check_packing(joins, next(iter(load(2, batch_transform=sl.CausalLM()))))


def test_the_trainer_refuses_packed_batches_that_its_model_would_join(model, trainer):
    bloom, packed = model("bloom"), load(sl.Packed(10, 2), batch_transform=sl.CausalLM())
    with pytest.raises(sl.ConfigError, match="BloomForCausalLM does not keep"):
        (run := trainer(bloom, train_dataset=packed)).train()
    assert run.state.global_step == 0
    assert trainer(bloom, check_packing=False).evaluate(packed)["eval_loss"] != one_by_one(bloom)
    with pytest.raises(sl.ConfigError, match=r"batch_transform=sl\.CausalLM"):
        trainer(model()).evaluate(load(sl.Packed(10, 2), fields=FIELDS))


def test_a_data_collator_makes_the_batches(hf, model, trainer):
    def collator(rows):
        seen.extend(row["input_ids"].tolist() for row in rows)
        assert all(row.keys() == {"input_ids"} for row in rows)
        return hf.DataCollatorWithFlattening()(rows)

    llama, seen = model(initializer_range=0.3), []
    loader = load(2, {"input_ids": ROWS, "text": [*"abcde"]})
    run = trainer(llama, train_dataset=load(2, {"input_ids": ROWS}), data_collator=collator)
    assert run.evaluate(loader)["eval_loss"] == one_by_one(llama)
    seen.clear()
    assert run.train().global_step == 3 and seen[:5] == ROWS
    assert "input_ids_length" in next(iter(run.train_dataset))
    with pytest.raises(sl.ConfigError, match="data_collator cannot be applied.*CausalLM"):
        run.evaluate(causal := load(2, batch_transform=sl.CausalLM()))
    run.data_collator = hf.default_data_collator
    assert run.evaluate(causal)["eval_loss"] == one_by_one(llama)


def test_deepspeeds_ranks_share_batches_as_in_accelerate_or_are_refused():
    """DeepSpeed needs a GPU, so its settings are given to a stand-in for the accelerator."""
    from accelerate import DistributedType

    from shardloader.huggingface.accelerator import check_ranks, place

    def accelerator(index, config=None):
        plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})
        return SimpleNamespace(
            distributed_type=DistributedType.DEEPSPEED,
            state=SimpleNamespace(deepspeed_plugin=plugin),
            parallelism_config=config,
            process_index=index,
            num_processes=4,
        )

    assert [place(accelerator(n)) for n in range(4)] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    check_ranks(accelerator(3), load(2, ranks=sl.Ranks(1, 2)))
    with pytest.raises(sl.ConfigError, match=r"here is sl\.Ranks\(1, 2\)"):
        check_ranks(accelerator(3), load(2, ranks=sl.Ranks(3, 4)))
    with pytest.raises(sl.ConfigError, match="sequence parallelism"):
        place(accelerator(0, SimpleNamespace(sp_size=2, non_data_parallel_size=2)))
