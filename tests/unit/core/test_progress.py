import time

from aida_core import progress


def test_a_log_file_gets_one_early_line_with_the_true_count(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_DELAY_SECONDS", 0.01)
    for index in progress.track_progress(range(5), "Counting"):
        time.sleep(0.15 * (index > 0))
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Counting") and ("1/5" in line or "2/5" in line)
