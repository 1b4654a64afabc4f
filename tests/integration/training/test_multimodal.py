import math

import pytest
import torch

from aida_preprocess.sequence import SLOTS, Vocabulary
from aida_training.multimodal.network import Multimodal, compute_asymmetric_loss


def test_the_asymmetric_loss_follows_its_formula():
    probabilities = torch.tensor([[0.6, 0.55, 0.04]])
    expected = -math.log(0.6) - 0.5**4 * math.log(0.5)  # The last is within the margin.
    assert compute_asymmetric_loss(probabilities.logit(), torch.tensor([0])) == pytest.approx(
        expected
    )


def test_padding_changes_no_answer():
    torch.manual_seed(0)
    network = Multimodal(Vocabulary(["a", "b"], ["c", "d"]), 8, 3).eval()
    shapes = [(2, 9), (2, 9), (2, 9, SLOTS), (2, 9, SLOTS), (2, 9)]
    events, texts = [torch.randint(0, 3, shape) for shape in shapes], torch.randn(2, 2, 8)
    together, _ = network(*events, *texts, lengths=torch.tensor([9, 4]))
    alone, _ = network(*(tensor[1:, :4] for tensor in events), *texts)
    torch.testing.assert_close(together[1:], alone)
