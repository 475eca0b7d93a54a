import pytest

pytestmark = pytest.mark.extras
FRAMEWORKS = ("lightning", "accelerate", "trainer")
BEFORE = 12  # the batches of the three steps before each checkpoint


@pytest.fixture(scope="module")
def runs(launch):
    runs = launch("steps_job.py")
    return runs["two"], runs["one"][0]


def in_order(ranks, name, run):
    """Each of the two ranks has two batches of a step."""
    own = [rank[name][run]["trained"] for rank in ranks]
    return [batch for at in range(0, len(own[0]), 2) for rank in own for batch in rank[at : at + 2]]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_total_is_trained_once_however_many_epochs_are_asked_for(runs, name):
    two, one = runs
    assert in_order(two, name, "total") == one["planned"]
    assert in_order(two, name, "before") == one["planned"][:BEFORE]


@pytest.mark.parametrize("run", ["total", "epochs"])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_run_of_two_ranks_resumes_on_one_to_the_same_weights(runs, name, run):
    two, one = runs
    assert one[name][run]["trained"] == in_order(two, name, run)[BEFORE:]
    assert one[name][run]["weight"] == pytest.approx(two[0][name][run]["weight"], rel=1e-5)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_accumulation_that_does_not_match_the_steps_is_refused(runs, name):
    assert "is 3; set it to 4" in runs[1][name]["mismatch"]


def test_a_distributed_checkpoint_loads_on_another_world_size_with_a_changed_mix(runs):
    assert runs[1]["dcp"] == runs[1]["planned"][BEFORE:]
