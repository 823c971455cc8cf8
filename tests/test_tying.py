"""The embedding and the head: stored once if they are one matrix, twice if they are two."""

import onnx
import pytest
import torch
from checkpoints import VOCABULARY, edit_json, edit_tensors
from folders import copy, exported, refusal
from traces import errors, graph_trace, load_reference, reference_trace

from mobius import MobiusError
from mobius.components import tensors as lazy

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def last_value_differs(tensors):
    tensors[HEAD] = tensors[EMBEDDING].clone()
    tensors[HEAD][-1, -1] += 8


LAYOUTS = {
    "embedding only": lambda tensors: tensors.pop(HEAD),
    "head only": lambda tensors: tensors.pop(EMBEDDING),
    "equal": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "equal in two types": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].float()}),
    "different": lambda tensors: None,
    "last value differs": last_value_differs,
    "neither": lambda tensors: (tensors.pop(HEAD), tensors.pop(EMBEDDING)),
    "misshapen copy": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING][:-1].clone()}),
}


def checkpoint(case, tmp_path, layout, flag):
    model = copy(case, "llama-16", tmp_path)
    edit_tensors(model, LAYOUTS[layout])
    edit_json(model / "config.json", tie_word_embeddings=flag)
    return model


@pytest.mark.parametrize(
    ("layout", "flag", "stored"),
    [
        ("embedding only", True, 1),
        ("head only", True, 1),
        ("equal", True, 1),
        ("equal", False, 1),
        ("equal in two types", True, 1),
        ("different", True, 2),
        ("different", False, 2),
        ("last value differs", True, 2),
    ],
)
def test_the_tensors_decide(case, tmp_path, monkeypatch, layout, flag, stored):
    monkeypatch.setattr(lazy, "TILE_BYTES", 1024)  # so that the comparison takes several tiles
    model, out = checkpoint(case, tmp_path, layout, flag), tmp_path / "out"
    exported(model, out, features="paged-attention", ep="cpu")
    graph = onnx.load(out / "model.onnx", load_external_data=False).graph
    assert sum(VOCABULARY in tensor.dims for tensor in graph.initializer) == stored
    assert max(errors(graph_trace(out), reference_trace(load_reference(model))).values()) < 2e-5


@pytest.mark.parametrize(
    ("layout", "flag", "said"),
    [
        ("embedding only", False, "lm_head.weight is missing, and config.json does not tie it"),
        ("head only", False, f"{EMBEDDING} is missing"),
        ("neither", True, f"{EMBEDDING} is missing"),
        ("misshapen copy", True, f"{HEAD} has shape [{VOCABULARY - 1}, 128]"),
    ],
)
def test_a_missing_matrix_is_not_made_up(case, tmp_path, layout, flag, said):
    assert said in refusal(checkpoint(case, tmp_path, layout, flag), tmp_path / "out")


def test_a_fault_in_the_second_copy_is_found(case, tmp_path):
    model = checkpoint(case, tmp_path, "equal", True)
    edit_tensors(model, lambda tensors: tensors[HEAD][5].fill_(torch.nan))
    with pytest.raises(MobiusError, match=f"{HEAD} holds NaN"):
        exported(model, tmp_path / "out")
