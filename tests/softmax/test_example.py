"""The GPT-2 example. No test downloads the model."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from softmax.cases import logits

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "softmax_gpt2.py"))


def real_logits():
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache(EXAMPLE["MODEL"], "model.safetensors"), str):
        pytest.skip("GPT-2 is not in the cache; run examples/softmax_gpt2.py once")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
        return EXAMPLE["logits_and_next_tokens"]()


def synthetic_logits():
    return torch.from_numpy(logits((5, 50_257)) - np.float32(100)), torch.arange(5)


@pytest.mark.parametrize("source", [synthetic_logits, real_logits])
def test_no_row_of_ours_changes(capsys, source):
    EXAMPLE["compare"](*source(), "cpu", compiled=False)
    printed = capsys.readouterr().out
    assert float(re.search(r"bitforbit +0 +0 +0 +(\S+)", printed)[1]) < 1e-5
    assert "bits of log_softmax: True" in printed
