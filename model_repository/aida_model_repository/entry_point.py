"""The only import of the generated `model.py` files. Never move or rename it or its function."""


def get_model_class(*, batched: bool) -> type:
    """Return the `TritonPythonModel` of a Python step, or of a `batched` PyTorch step."""
    if batched:
        from aida_model_repository.batching import BatchedStepModel

        return BatchedStepModel
    from aida_model_repository.adapter import PythonStepModel

    return PythonStepModel
