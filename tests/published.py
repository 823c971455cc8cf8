"""Checkpoints at published geometries whose weights are holes in a sparse file: right headers, and no disk used."""

import json

import torch
from random_models import EOS, new_model, save_tokenizer


def hollow_checkpoint(folder, geometry):
    with torch.device("meta"):
        model = new_model(**geometry, bos_token_id=None, eos_token_id=EOS)
    config, tensors = model.config, model.state_dict()
    config.save_pretrained(folder)
    save_tokenizer(folder)
    header, end = {}, 0
    for name, tensor in tensors.items():
        if not (config.tie_word_embeddings and name == "lm_head.weight"):
            start, end = end, end + 2 * tensor.numel()
            header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder
