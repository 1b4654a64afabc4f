from aida_benchmarks import timing, training


def test_the_training_benchmark_runs(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    [row] = training.run([(2, 100)], sizes | {"num_hidden_layers": 2, "vocab_size": 50}, rounds=1)
    assert row["case"] == "100 tokens"
    assert row["ratio"] == row["transformers_seconds"] / row["aida_seconds"]
