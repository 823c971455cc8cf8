"""The config keys that every mixture of experts shares."""

from mobius.components.moe import Router
from mobius.tasks.raw import RawConfig

MAX_EXPERTS = 2048


def parse_router(
    raw: RawConfig, count_key: str, kind: type[Router] = Router, grouped: bool = False, normalize: bool = False
) -> Router:
    """`normalize` is the family's default for norm_topk_prob."""
    # Some versions of transformers save the number of experts under a name of their own.
    key = next((key for key in (count_key, "num_local_experts", "num_experts") if raw.has(key)), count_key)
    experts = raw.integer(key, most=MAX_EXPERTS)
    groups = raw.integer("n_group", 1, most=experts) if grouped else 1
    chosen_groups = raw.integer("topk_group", 1, most=groups) if grouped else 1
    if experts % groups:
        raw.reject("n_group", f"it must divide the {experts} experts")
    chosen = raw.integer("num_experts_per_tok", most=experts // groups * chosen_groups)
    normalize = raw.flag("norm_topk_prob", normalize and "norm_topk_prob" not in raw.values)
    return kind(experts, chosen, normalize, groups, chosen_groups)
