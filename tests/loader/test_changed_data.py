"""Datasets, functions and arrays that the user changes between loops."""

import os
import time

import numpy as np
import pytest

import shardloader as sl


class Sized:
    def __init__(self):
        self.size, self.labels = 1, [0] * 500
        self.rng = np.random.default_rng()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return {"size": self.size, "label": self.labels[row], "pid": os.getpid()}


def values(loader, name):
    found = np.concatenate([batch[name] for batch in loader])
    time.sleep(0.02)  # for the workers to run ahead
    return found


@pytest.mark.parametrize("through", [lambda loader: loader, lambda loader: loader.pipe])
def test_each_loop_sees_the_attributes_that_the_dataset_has_then(through):
    data = Sized()
    with sl.load(data, 100, workers=(0, 1)) as loader:
        assert set(values(through(loader), "size")) == {1}
        data.size = 2
        assert set(values(through(loader), "size")) == {2}
        data.labels[333] = 7
        assert np.flatnonzero(values(through(loader), "label")).tolist() == [333]


def test_workers_stay_if_only_an_epoch_or_a_generator_has_changed():
    class WithEpoch(Sized):
        def set_epoch(self, epoch):
            self.epoch, self.size = epoch, 10 + epoch

    data, pids = WithEpoch(), set()
    with sl.load(data, 100, workers=(0, 1)) as loader:
        for epoch in range(3):
            data.rng.random()
            data.epoch = epoch
            batches = list(loader)
            assert batches[0]["size"][0] == 10 + epoch
            pids.add(batches[0]["pid"][0])
    assert len(pids) == 1


def test_each_loop_sees_what_a_function_refers_to_then():
    settings = {"scale": 1}

    def scaled(batch):
        return {"x": batch["x"] * settings["scale"]}

    with sl.load({"x": np.ones(8)}, 4, batch_transform=scaled, workers=(0, 1)) as loader:
        for settings["scale"] in (1, 2):
            assert set(values(loader, "x")) == {settings["scale"]}


@pytest.mark.parametrize("workers", ["auto", (0, 1), 0])
@pytest.mark.parametrize("rows", [100, 100_000])
def test_each_loop_sees_an_array_as_it_is_then(workers, rows):
    labels = np.zeros((rows, 2), np.int64)
    fields = {"y": sl.Field(dtype="float32")}
    with sl.load({"y": labels}, rows // 4, fields=fields, workers=workers) as loader:
        for labels[:, 1] in range(3):
            assert np.array_equal(values(loader, "y"), labels)


@pytest.mark.extras
def test_each_loop_sees_the_tensors_and_indices_of_torchs_datasets():
    import torch

    labels = torch.zeros(100_000)
    part = torch.utils.data.Subset(torch.utils.data.TensorDataset(labels), [0, 1])
    with sl.load(part, 1) as loader:
        assert values(loader, 0).tolist() == [0, 0]
        labels[1] = labels[50_001] = 5
        assert values(loader, 0).tolist() == [0, 5]
        part.indices = [50_001, 2]
        assert values(loader, 0).tolist() == [5, 0]


class Reader:
    """Opens its file at first use, as the docs advise."""

    def __init__(self, path):
        self.path, self.file, self.shift = path, None, 0

    def byte(self, row):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
        return os.pread(self.file.fileno(), 1, row)[0] + self.shift


class OpensLate(Sized):
    def __init__(self, path):
        super().__init__()
        self.reader = Reader(path)

    def __getitem__(self, row):
        return super().__getitem__(row) | {"byte": self.reader.byte(row)}


@pytest.fixture
def zeros(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(500))
    return tmp_path / "zeros"


@pytest.mark.parametrize("through", [lambda loader: loader, lambda loader: loader.pipe])
def test_a_look_that_opens_a_file_keeps_the_workers_but_hides_no_change(zeros, through):
    data = OpensLate(zeros)
    with sl.load(data, 100, workers=(0, 1)) as loader:
        before = set(values(through(loader), "pid"))
        data[0]
        with data.reader.file:
            assert set(values(through(loader), "pid")) == before
            data.reader.shift = 1
            with pytest.warns(RuntimeWarning, match=r"reader\.file cannot be pickled"):
                assert set(values(through(loader), "byte")) == {1}
            data.size = 2
            assert set(values(through(loader), "size")) == {2}
        assert loader.stats().executor == "inline"


class Scaled:
    def __init__(self, epoch=0):
        self.epoch = epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, row):
        return {"x": row["x"] * self.epoch}


def test_each_loop_sees_the_epoch_that_the_user_gives_a_transform():
    with sl.load({"x": np.ones(8)}, 4, transform=(scaled := Scaled()), workers=(0, 1)) as loader:
        for epoch in range(2):
            scaled.set_epoch(epoch)
            assert set(values(loader, "x")) == {epoch}


def test_each_loop_sees_a_switch_between_objects_that_the_dataset_holds():
    class Switching(Sized):
        def __getitem__(self, row):
            return self.transform({"x": 1})

    data = Switching()
    data.weak, data.strong = Scaled(1), Scaled(10)
    data.transform = data.weak
    with sl.load(data, 100, workers=(0, 1)) as loader:
        assert set(values(loader, "x")) == {1}
        data.transform = data.strong
        assert set(values(loader, "x")) == {10}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_loop_sees_signs_that_are_flipped_in_a_large_array(dtype):
    signs = np.ones((10_000, 16), dtype)
    with sl.load({"y": signs}, 10_000) as loader:
        for row in range(0, 10_000, 999):
            assert np.array_equal(values(loader, "y"), signs)
            signs[row] *= -1


def test_a_dataset_that_leaves_its_file_out_of_pickles_may_change_after_a_look(zeros):
    class Tidy(OpensLate):
        def __getstate__(self):
            return vars(self) | {"reader": Reader(self.reader.path)}

    data = Tidy(zeros)
    with sl.load(data, 100, workers=(0, 1)) as loader:
        assert set(values(loader, "size")) == {1}
        data[0]
        data.reader.file.close()
        data.size = 2
        assert set(values(loader, "size")) == {2}


class Records:
    def __init__(self):
        self.records = [{"label": 0} for _ in range(1000)]
        self.wide = np.zeros((1000, 5000), np.float32)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, row):
        return {"label": self.records[row]["label"], "sum": self.wide[row].sum()}


def test_each_loop_sees_one_change_in_a_long_list_or_a_large_array():
    data = Records()
    with sl.load(data, 500, workers=(0, 1)) as loader:
        assert not values(loader, "label").any()
        data.records[777]["label"] = 1
        assert np.flatnonzero(values(loader, "label")).tolist() == [777]
        data.records[5]["label"] = label = np.zeros((), int)
        assert np.flatnonzero(values(loader, "label")).tolist() == [777]
        label[...] = 1
        assert np.flatnonzero(values(loader, "label")).tolist() == [5, 777]
        data.wide[3, 4321] = 1
        assert np.flatnonzero(values(loader, "sum")).tolist() == [3]


@pytest.mark.parametrize("workers", ["auto", (0, 1)])
@pytest.mark.parametrize("step", [1, 2])
def test_each_loop_sees_two_labels_swapped_in_a_large_array(workers, step):
    labels = np.arange(200_001 * step)[::step]
    with sl.load({"y": labels}, 50_000, workers=workers) as loader:
        for one, other in (1, 1), (1, 2), (-1, -2):
            labels[[one, other]] = labels[[other, one]]
            assert np.array_equal(values(loader, "y"), labels)


def test_each_split_of_the_pipe_sees_the_dataset_as_it_is_then():
    data = Sized()
    with sl.load(data, 100, workers=(0, 1)) as loader:
        splits = loader.pipe.split(2)
        for data.size in (1, 2):
            assert [set(values(own, "size")) for own in splits] == [{data.size}] * 2


def test_a_cursor_of_the_pipe_sees_another_part_of_a_mapped_file(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(8))
    data, labels = Sized(), np.load(tmp_path / "labels.npy", mmap_mode="r")
    data.labels = labels[:4]
    with sl.load(data, 4, workers=(0, 1)) as loader:
        for data.labels in (labels[:4], labels[4:]):
            with loader.pipe.cursor() as cursor:
                assert np.array_equal(values(cursor, "label"), data.labels)


@pytest.mark.extras
@pytest.mark.parametrize("dtype", ["int64", "bfloat16"])
def test_each_loop_sees_a_few_changes_to_a_large_tensor(dtype):
    import torch

    labels = torch.zeros(200_000, dtype=getattr(torch, dtype))
    with sl.load({"y": labels}, 50_000) as loader:
        assert not values(loader, "y").any()
        labels[1] = 1
        assert np.flatnonzero(values(loader, "y")).tolist() == [1]


@pytest.mark.parametrize("dtype", [float, np.uint8])
def test_changed_weights_are_refused(dtype):
    weights = np.ones(100_000, dtype)
    with sl.load(sl.Weighted({"x": np.arange(100_000)}, weights, rows=8), 4) as loader:
        assert len(values(loader, "x")) == len(values(loader, "x")) == 8
        weights[77] = 50
        with pytest.raises(sl.ConfigError, match=r"weights of sl\.Weighted have changed"):
            iter(loader)


def test_another_length_is_refused():
    data = Sized()
    loader = sl.load(data, 100, workers=0)
    data.labels.append(0)
    with pytest.raises(sl.ConfigError, match="the Sized has changed from 500 to 501"):
        iter(loader)
