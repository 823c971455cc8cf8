"""Model families: what each one's config means, and what is eligible for export."""

from mobius.tasks import llama, qwen
from mobius.tasks.task import Task

TASKS: dict[str, Task] = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
}
