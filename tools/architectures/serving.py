"""The parts of an architecture's row that vLLM's source determines."""

import re

from architectures import modules

# vLLM runs an architecture that it does not list through transformers' model, and fuses these if it finds them.
_USUAL_GROUPS = {("k_proj", "q_proj", "v_proj"): "qkv_proj", ("gate_proj", "up_proj"): "gate_up_proj"}


def describe(model_type, row, served):
    """`served` maps the name of each class in vLLM's registry to what its source says."""
    own = _served_as(model_type, served)
    text = _served_as(row["text_model"], served) if row["text_model"] else []
    linears = [pattern for role in ("linear", "expert", "encoder") for pattern in row["roles"].get(role, ())]
    groups = {group: whole for each in own + text for group, whole in each.fused.items()} if own else _USUAL_GROUPS
    plain = [
        pattern
        for pattern in linears
        if pattern not in row["roles"].get("expert", ())
        and any(each.never_quantizes(f"model.{pattern.replace('*', '0')}") for each in own[:1])
    ]
    return {"runs_in_vllm": bool(own), "fused": _fused(groups, linears, row["renamed"]), "plain_in_vllm": plain}


def _served_as(model_type, served):
    """transformers runs some architectures with another's classes, so vLLM's are also found by their own names."""
    stem = re.sub("[-_]", "", model_type)
    own_name = re.compile(f"{stem}(ForCausalLM|ForConditionalGeneration|LMHeadModel)", re.IGNORECASE)
    names = [name for name in served if own_name.fullmatch(name.replace("_", ""))] + modules.classes_of(model_type)
    return [served[name] for name in dict.fromkeys(names) if name in served]


def _fused(groups, linears, renamed):
    """Map each part to its fused module. Only groups with two siblings in transformers' model count."""
    siblings = {}
    for pattern in linears:
        parent, _, leaf = pattern.rpartition(".")
        siblings.setdefault(parent, set()).add(leaf)
    fused = {}
    for group, whole in sorted(groups.items(), key=lambda item: (-len(item[0]), item[1])):
        parts = {part for leaves in siblings.values() if len(found := leaves & set(group)) > 1 for part in found}
        joined = next((fused[part] for part in sorted(parts) if part in fused), whole)  # groups that overlap are one
        fused |= dict.fromkeys(parts - fused.keys(), joined)
    for stored in linears:  # a part is also fused under the name that a checkpoint gives it
        for loaded in renamed.get(stored, ()):
            if whole := fused.get(loaded.rpartition(".")[2]):
                fused.setdefault(stored.rpartition(".")[2], whole)
    return dict(sorted(fused.items()))
