"""Model families: what each one's config means, and what is eligible for export."""

from mobius.tasks import deepseek, llama, minicpm3, qwen, qwen_hybrid, qwen_moe
from mobius.tasks.task import Task

TASKS: dict[str, Task] = {
    "deepseek_v2": deepseek.DEEPSEEK_V2,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "llama": llama.LLAMA,
    "minicpm3": minicpm3.MINICPM3,
    "mistral": llama.MISTRAL,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen_moe.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_5": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE_TEXT,
    "qwen3_5_text": qwen_hybrid.QWEN3_5_TEXT,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
}
