import pytest

from tests.helpers import checkpoint, differing


@pytest.mark.parametrize("workload", ["classify", "regress", "codec", "voice"])
def test_a_seed_gives_the_same_weights_with_an_empty_and_a_filled_cache(run, workload, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_TASKS_CACHE", str(tmp_path / "cache"))
    for folder in ("first", "second"):
        run("fit", "--config", f"{workload}-demo", "--trainer.max_steps", 2, "--trainer.default_root_dir", folder)
    assert not differing(checkpoint("first")["state_dict"], checkpoint("second")["state_dict"])
