from itertools import chain

import pytest

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def ranks(launch):
    return launch("process_group_job.py")["late"]


def test_a_peek_before_the_process_group_leaves_no_rank_with_a_wrong_split(ranks):
    for rank in ranks:
        assert rank["new loops"] == [rank["planned"]] * 3 and rank["length"] == len(rank["planned"])
        assert "before the process group was made" in rank["old loop"]
    rest = {row for rank in ranks for batch in rank["restored"] for row in batch}
    assert rest == set(range(200)) - set(ranks[0]["taken before"])


def test_each_ranks_state_survives_torchs_distributed_checkpoint(ranks):
    assert all(rank["resumed"] == rank["unbroken"] for rank in ranks)
    assert ranks[0]["resumed"]["pipe"] != ranks[1]["resumed"]["pipe"] != []


def test_jax_finds_its_ranks_and_joins_their_batches_if_they_have_one_shape(launch):
    ranks = launch("jax_job.py")["jax"]
    assert ranks[0]["joined"] == ranks[1]["joined"]
    assert sorted(row for row in chain(*ranks[0]["joined"]) if row >= 0) == list(range(200))
    faults = [
        *("differ in rows", "differ in rows", "width of field 'ids'", "differ in width"),
        *("width of field 'row'", "width of field '_index'", "uneven", "1 different parts"),
        "had the global shape",
    ]
    for rank in ranks:
        assert rank["found"] == rank["planned"]
        assert (rank["shapes"], rank["packed"], rank["whole"]) == (
            [[32, 24]],
            [[8, 32]],
            [[16, 24]],
        )
        for fault, error in zip(faults, rank["refused"], strict=True):
            assert fault in error
