import numpy as np
import pytest

import shardloader as sl

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:::lightning")]


def make_loader(folder):
    return sl.load(folder / "rows.npy", 4, shuffle=True, output="torch")


@pytest.fixture
def planned(tmp_path):
    """Three epochs of ten batches, as a plain loop gets them."""
    np.save(tmp_path / "rows.npy", np.arange(40))
    with make_loader(tmp_path) as loader:
        return [[batch["data"].tolist() for batch in loader] for _ in range(3)]


def fit(folder, resume=None, save_every=None, **options):
    import lightning
    import torch

    epochs = [[], [], []]

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            epochs[self.current_epoch].append(batch["data"].tolist())
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=save_every, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=3, accelerator="cpu", callbacks=saver, **quiet, **options
    )
    with make_loader(folder) as loader:
        trainer.fit(Recorder(), loader, ckpt_path=resume)
    return epochs


@pytest.mark.parametrize("limit", [None, 3])
def test_three_epochs_have_three_orders(tmp_path, planned, limit):
    epochs = fit(tmp_path, limit_train_batches=limit)
    assert epochs == [batches[:limit] for batches in planned]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]


@pytest.mark.parametrize(("save_every", "step"), [(None, 10), (5, 15), (5, 10)])
def test_a_checkpoint_resumes_at_the_next_batch(tmp_path, planned, save_every, step):
    fit(tmp_path, save_every=save_every)
    rest = fit(tmp_path, resume=tmp_path / f"step={step}.ckpt")
    assert rest == [batches[max(step - 10 * e, 0) :] for e, batches in enumerate(planned)]
