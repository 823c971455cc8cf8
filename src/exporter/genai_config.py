"""genai_config.json: how GenAI loads, feeds and schedules the graph."""

from typing import Any

from mobius.components.cache import Cache
from mobius.exporter.generation import Generation
from mobius.exporter.memory import SCHEDULED_TOKENS, Fit
from mobius.tasks.config import DecoderConfig
from mobius.tasks.task import Target

FILE = "genai_config.json"
MODEL, HEAD_MODEL = "model.onnx", "mtp.onnx"

# The Engine takes this share of 90% of the free memory, and the allocator may round every pool up to twice its size.
# That leaves over a third for activations, samplers and captured graphs.
GPU_UTILIZATION = 0.35
CPU_POOL_BYTES = 2 << 30
CPU_SESSION = {
    "provider_options": [],
    "session.prepack.enable_parallel": "1",  # packing weights is most of a load
    "session.force_spinning_stop": "1",  # after a step, its threads would keep the cores from a drafting model's
}


def genai_config(
    config: DecoderConfig, target: Target, cache: Cache, generation: Generation, memory: Fit | None
) -> dict[str, Any]:
    inputs = {"input_ids": "input_ids"}
    inputs |= {"logits_indices": "logits_indices"} if target.paged else {"attention_mask": "attention_mask"}
    cuda = {
        "provider_options": [{"cuda": {"enable_cuda_graph": str(int(target.paged))}}],
        "session.use_device_allocator_for_initializers": "1",  # the arena would round the weights up too
        "ep.cuda.enable_gemm_auto_tune": "1",  # small products then time other kernels against cuBLAS
    }
    if target.paged:  # checking the Engine's own block tables would take three more kernels in every layer
        cuda["session.paged_attention.skip_input_sanitizer"] = "1"
    if target.quantize:
        # The fast integer kernels are off by default, and take no bias, which this fusion would hand them.
        cuda |= {"ep.cuda.fpa_intb_gemm": "1", "optimization.disable_specified_optimizers": "MatMulNBitsFusion"}
        cuda["ep.cuda.fpa_intb_profile_m"] = "1"  # larger steps are tuned when they first come, not while loading
    result: dict[str, Any] = {
        "model": {
            "type": "decoder",
            "vocab_size": config.vocabulary,
            "context_length": target.context_length,
            **generation.token_ids,
            "decoder": {
                "filename": MODEL,
                "hidden_size": config.norm.size,
                "num_hidden_layers": cache.layers,
                "num_attention_heads": cache.buffers[0].query,
                "num_key_value_heads": cache.buffers[0].key_value,
                "head_size": cache.buffers[0].size,
                "session_options": cuda if target.cuda else dict(CPU_SESSION),
                "inputs": {
                    **inputs,
                    "past_key_names": "past_key_values.%d.key",
                    "past_value_names": "past_key_values.%d.value",
                },
                "outputs": {
                    "logits": "logits",
                    "present_key_names": "present.%d.key",
                    "present_value_names": "present.%d.value",
                },
            },
        },
        "search": {"max_length": target.context_length, "past_present_share_buffer": True, **generation.search},
    }
    if target.paged:
        heads = cache.buffers[0]
        head_bytes = 2 * heads.key_value * heads.size * target.dtype.itemsize if config.draft_layer else 0
        if target.cuda:
            pool = _cuda_pool(target.block_size, memory)
        else:
            longest = target.context_length + target.block_size
            tokens = 2 * longest if cache.states else target.context_length  # a prefix hit there takes its room twice
            pool = cpu_pool(tokens, target.block_size, cache.bytes_per_token, head_bytes)
        result["engine"] = {
            "dynamic_batching": {"block_size": target.block_size, "max_batch_size": target.max_batch_size, **pool}
        }
    if cache.states:
        _add_states(result["model"]["decoder"], cache)
    if config.draft_layer:
        _add_draft_head(result["model"])
    elif cache.states and target.paged:
        result["search"]["chunk_size"] = recurrent_chunk(target.block_size, target.cuda)
    return result


def recurrent_chunk(block_size: int, cuda: bool) -> int:
    """Prompt tokens in a step. A recurrent state joins the prefix cache only from a step that ends with a block."""
    return max(block_size, 512 if cuda else 256)


def _add_states(decoder: dict[str, Any], cache: Cache) -> None:
    layers, states = list(cache.states), next(iter(cache.states.values()))
    decoder["inputs"] |= {f"past_{x.kind}_names": f"past.%d.{x.kind}" for x in states}
    decoder["outputs"] |= {f"present_{x.kind}_names": f"present.%d.{x.kind}" for x in states}
    if not cache.drafts:
        return
    decoder["state_update_capacity"] = cache.drafts
    decoder["inputs"] |= {"state_update_capture_count": "capture_count", "state_update_active": "capture_active"}
    decoder["outputs"]["state_update_conv_value_names"] = "update.%d.conv"
    decoder["outputs"]["state_update_recurrent_capsule_names"] = "update.%d.recurrent"
    paged = [layer for layer in range(cache.layers) if layer not in layers]
    decoder["state_groups"] = [{"kind": "paged_kv", "layer_ids": paged}]
    for state in states:
        update = {"capacity": cache.drafts, **({"key_head_count": state.key_heads} if state.key_heads else {})}
        decoder["state_groups"].append({"kind": f"fixed_{state.kind}", "layer_ids": layers, "state_update": update})


def _add_draft_head(model: dict[str, Any]) -> None:
    decoder = model["decoder"]
    decoder["outputs"]["hidden_states"] = "hidden_states"
    model["mtp"] = {
        "filename": HEAD_MODEL,
        "num_hidden_layers": 1,
        **{key: decoder[key] for key in ("num_key_value_heads", "head_size")},
        "main_hidden_states": "hidden_states",
        "inputs": {"hidden_states": "hidden_states"},
        "outputs": {"hidden_states": "hidden_states_out"},
    }


def _cuda_pool(block_size: int, memory: Fit | None) -> dict[str, Any]:
    size = {"num_blocks": memory.cache_tokens // block_size} if memory else {"gpu_utilization_factor": GPU_UTILIZATION}
    return {**size, "max_scheduled_tokens": SCHEDULED_TOKENS}


def cpu_pool(context_length: int, block_size: int, bytes_per_token: int, head_bytes: int) -> dict[str, Any]:
    """Room for one request of full length, or more where that is cheap. Pages take memory only once they are used."""
    tokens = max(context_length, min(16 * context_length, CPU_POOL_BYTES // bytes_per_token))
    blocks = with_head(max(-(-tokens // block_size), 16), bytes_per_token, head_bytes)
    # A step's scores take heads x scheduled tokens x context floats.
    return {"num_blocks": blocks, "max_scheduled_tokens": 512}


def with_head(blocks: int, bytes_per_token: int, head_bytes: int) -> int:
    """The `num_blocks` that leaves the model these `blocks`: the Engine takes a prediction head's pools out of it."""
    return blocks + -(-blocks * head_bytes // bytes_per_token)
