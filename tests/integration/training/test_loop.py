import numpy as np
import pytest
import torch

from aida_training import loop

CASES = 100


def train(directory, killed_at=None):
    """Return the trained weights and the number of steps that this run executed."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
    data, steps = torch.randn(CASES, 4), []

    def compute_loss(module, batch, random):
        if len(steps) == killed_at:
            raise KeyboardInterrupt
        steps.append(batch)
        return (module(data[batch]).float() - random.random()).square().sum()

    groups = [{"params": module.parameters(), "lr": 0.1}]
    loop.run_training(
        loop.TrainingTask("t", module, groups, np.ones(CASES, np.int64), compute_loss),
        3,
        0,
        directory,
    )
    return module[1].weight.detach(), len(steps)


def test_a_resumed_run_reports_progress_from_its_saved_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, killed_at=5)
    monkeypatch.setattr("aida_core.progress.LOG_DELAY_SECONDS", 0)
    train(tmp_path)
    assert " 5/12 " in capsys.readouterr().err


def test_a_resumed_run_matches_an_uninterrupted_one_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    uninterrupted, steps = train(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "b", killed_at=5)
    resumed, remaining_steps = train(tmp_path / "b")
    assert remaining_steps == steps - 5
    assert torch.equal(resumed, uninterrupted)
