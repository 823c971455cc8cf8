"""genai_config.json: how GenAI loads, feeds and schedules the graph."""

from typing import Any

from mobius.components.cache import Cache
from mobius.exporter.generation import Generation
from mobius.exporter.memory import SCHEDULED_TOKENS, Fit
from mobius.tasks.config import DecoderConfig
from mobius.tasks.task import Target

FILE = "genai_config.json"
MODEL = "model.onnx"

# The Engine takes this share of 90% of the free memory, and the allocator may round every pool up to twice its size.
# That leaves over a quarter for activations and captured graphs.
GPU_UTILIZATION = 0.4
CPU_POOL_BYTES = 2 << 30


def genai_config(
    config: DecoderConfig, target: Target, cache: Cache, generation: Generation, memory: Fit | None
) -> dict[str, Any]:
    inputs = {"input_ids": "input_ids"}
    inputs |= {"logits_indices": "logits_indices"} if target.paged else {"attention_mask": "attention_mask"}
    cuda = {
        "provider_options": [{"cuda": {"enable_cuda_graph": str(int(target.paged))}}],
        "session.use_device_allocator_for_initializers": "1",  # the arena would round the weights up too
    }
    if target.quantize:
        # The fast integer kernels are off by default, and take no bias, which this fusion would hand them.
        cuda |= {"ep.cuda.fpa_intb_gemm": "1", "optimization.disable_specified_optimizers": "MatMulNBitsFusion"}
    result = {
        "model": {
            "type": "decoder",
            "vocab_size": config.vocabulary,
            "context_length": target.context_length,
            **generation.token_ids,
            "decoder": {
                "filename": MODEL,
                "hidden_size": config.norm.size,
                "num_hidden_layers": len(cache.buffers) // 2,
                "num_attention_heads": cache.buffers[0].query,
                "num_key_value_heads": cache.buffers[0].key_value,
                "head_size": cache.buffers[0].size,
                "session_options": cuda if target.cuda else {"provider_options": []},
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
        if target.cuda:
            pool = _cuda_pool(target.block_size, memory)
        else:
            pool = cpu_pool(target.context_length, target.block_size, cache.bytes_per_token)
        result["engine"] = {
            "dynamic_batching": {"block_size": target.block_size, "max_batch_size": target.max_batch_size, **pool}
        }
    return result


def _cuda_pool(block_size: int, memory: Fit | None) -> dict[str, Any]:
    size = {"num_blocks": memory.cache_tokens // block_size} if memory else {"gpu_utilization_factor": GPU_UTILIZATION}
    return {**size, "max_scheduled_tokens": SCHEDULED_TOKENS}


def cpu_pool(context_length: int, block_size: int, bytes_per_token: int) -> dict[str, Any]:
    """Room for one request of full length, or more where that is cheap. Pages take memory only once they are used."""
    tokens = max(context_length, min(16 * context_length, CPU_POOL_BYTES // bytes_per_token))
    # A step's scores take heads x scheduled tokens x context floats.
    return {"num_blocks": max(-(-tokens // block_size), 16), "max_scheduled_tokens": 512}
