"""Finding what each module of an architecture is, by building its models on the meta device."""

import contextlib
import re

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from architectures import tiny
from restride.checkpoints.architectures import pattern_of

# Options that change which modules a model has. Every flag of a config is flipped too.
_VARIANTS = [
    {"q_lora_rank": None},
    {"feed_forward_proj": "gated-gelu"},
    {"is_decoder": True, "add_cross_attention": True},
    {"mlp_only_layers": [0]},
    {"first_k_dense_replace": 0},
    {"n_shared_experts": 1},
    {"embedding_size": 128},
    {"word_embed_proj_dim": 128},
]
_IRRELEVANT_FLAGS = re.compile(r"output_.*|return_dict|use_cache|is_encoder_decoder|.*bias.*|.*kernels?|.*norm.*")
# transformers gives these a Linear for each expert once they are quantised, in place of stacks of [experts, in, out].
_LLAMA4_STACKS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_UNSTACKED = {"llama4": _LLAMA4_STACKS, "llama4_text": _LLAMA4_STACKS}
# Where two models of an architecture disagree about a name, the role that comes first wins.
_PRECEDENCE = ["stacked", "embedding", "router", "head", "conv1d", "other", "encoder", "expert", "linear"]


def describe(model_type):
    """Return the parts of an architecture's row that transformers' models determine."""
    kinds = [getattr(transformers, name, None) for name in classes_of(model_type)]
    prefixes = sorted({"model", *[kind.base_model_prefix for kind in kinds if kind]} - {""})
    roles, renamed, in_f32 = {}, {}, set()
    for model in _models(model_type):
        in_f32 |= {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
        for stored, loaded, role in _modules(model):
            stored, loaded = pattern_of(stored, prefixes), pattern_of(loaded, prefixes)
            if stored != loaded and role != "expert":
                renamed.setdefault(stored, set()).add(loaded)
            roles[stored] = min(role, roles.get(stored, role), key=_PRECEDENCE.index)
    for stored, names in renamed.items():
        is_split = len({name.rpartition(".")[2] for name in names}) > 1  # Two model classes may differ in the prefix.
        if is_split and roles[stored] in ("linear", "encoder"):
            roles[stored] = "other"
    unstacked = {}
    for stack in [pattern for pattern, role in roles.items() if role == "stacked" and model_type in _UNSTACKED]:
        for leaf, parts in _UNSTACKED[model_type].items():
            unstacked[f"{stack}.{leaf}"] = parts
            roles |= {f"{stack}.*.{part}": "expert" for part in parts}
    by_role = {role: sorted(name for name in roles if roles[name] == role) for role in reversed(_PRECEDENCE)}
    text_config = getattr(tiny.default_config(model_type), "text_config", None)
    return {
        "text_model": text_config.model_type if text_config and model_type not in tiny.VISION else "",
        "prefixes": prefixes,
        "roles": {role: patterns for role, patterns in by_role.items() if patterns},
        "renamed": {stored: sorted(names) for stored, names in sorted(renamed.items())},
        "unstacked": unstacked,
        "in_f32": sorted(in_f32),
    }


def classes_of(model_type):
    """List the names of the classes that transformers offers for an architecture, the usual one first."""
    tasks = [task for name, task in vars(modeling_auto).items() if re.fullmatch("MODEL_.*MAPPING_NAMES", name)]
    offered = [task[model_type] for task in tasks if model_type in task]
    names = [name for each in offered for name in ([each] if isinstance(each, str) else each)]
    main = [tiny.main_class(model_type).__name__] if model_type in tiny.MODEL_TYPES else []
    return list(dict.fromkeys([*main, *names]))


def _models(model_type):
    """Build each class at a tiny size, and the usual class at its default size and in every valid variant."""
    main = tiny.main_class(model_type)
    config = tiny.tiny_config(model_type)
    fields = tiny.fields_of(getattr(config, "text_config", config))
    flips = [{name: not value} for name, value in fields.items() if type(value) is bool]
    flips = [flip for flip in flips if not _IRRELEVANT_FLAGS.fullmatch(*flip)]
    variants = [variant for variant in _VARIANTS if variant.keys() <= fields.keys()]
    builds = [(name, {}) for name in classes_of(model_type)[1:]]
    builds += [(main.__name__, changes) for changes in (None, *variants, *flips)]
    yield _on_meta(main, config)
    for name, changes in builds:
        model = None
        with contextlib.suppress(Exception):  # many variants are invalid, and transformers says so in many ways
            config = tiny.default_config(model_type) if changes is None else tiny.tiny_config(model_type, **changes)
            model = _on_meta(getattr(transformers, name), config)
        if model is not None:
            yield model


def _on_meta(kind, config):
    with torch.device("meta"):
        return kind(config)


def _modules(model):
    """Yield each module that has a matrix: its name in a checkpoint, its name once loaded, and its role."""
    roles = _roles(model)
    yield from ((name, name, role) for name, role in roles.items())
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    if not transforms:
        return
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    everything = model.state_dict()
    first_layers = {}
    for key in everything:
        first_layers.setdefault(pattern_of(key, ()), _indices(key)[:1])
    parameters = {
        key: each for key, each in everything.items() if _indices(key)[:1] == first_layers[pattern_of(key, ())]
    }
    # The first are the names that save_pretrained writes. The second keep the prefixes of published checkpoints.
    saved = revert_weight_conversion(model, parameters)
    model._weight_conversions = transforms
    for key, tensor in (saved | revert_weight_conversion(model, parameters)).items():
        loaded, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, everything)
        stored, _, leaf = key.rpartition(".")
        loaded = loaded.rpartition(".")[0]
        if loaded not in roles or tensor.ndim < 2:
            continue
        if roles[loaded] == "stacked":
            is_one_expert = leaf == "weight" and tensor.ndim == 2 and converter
            yield stored, loaded, "expert" if is_one_expert else "stacked"
        elif converter and roles[loaded] in ("linear", "encoder"):
            yield from ((stored, each, "other") for each in _targets(loaded, converter, converters))
        elif _indices(stored) != _indices(loaded) and roles[loaded] == "linear":
            yield stored, loaded, "other"
        else:
            yield stored, loaded, roles[loaded]


def _targets(first, source_pattern, converters):
    """List the modules that one converter writes, given the first of them."""
    converter = next(each for each in converters if source_pattern in each.source_patterns)
    ends = [pattern.removesuffix(".weight") for pattern in converter.target_patterns]
    return [first.replace(ends[0], end) for end in ends]


def _indices(name):
    return [part for part in name.split(".") if part.isdecimal()]


def _roles(model):
    modules = dict(model.named_modules(remove_duplicate=False))
    stacked = {name for name, module in modules.items() if _is_stack_of_experts(name, module)}
    mixtures = {
        name.rpartition(".")[0]: _count(modules[name])
        for name in modules
        if name in stacked or name.endswith(".experts")
    }
    tied = {name.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for name in pair}
    parts = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]
    outputs = [part.get_output_embeddings() for part in parts]
    encoders = _encoders(model, parts)
    inside_base = set(model.base_model.modules())
    roles = dict.fromkeys(stacked, "stacked")
    for name, module in modules.items():
        weight = getattr(module, "weight", None)
        if name in stacked or not isinstance(weight, torch.Tensor) or weight.ndim != 2:
            continue
        counts = [count for parent, count in mixtures.items() if name.startswith(f"{parent}.")]
        if isinstance(module, torch.nn.Embedding) or "Embedding" in type(module).__name__:
            roles[name] = "embedding"
        elif counts and (_is_in_router(name, modules) or weight.shape[0] in (1, counts[-1])):
            roles[name] = "router"
        elif isinstance(module, Conv1D):
            roles[name] = "conv1d"
        elif not isinstance(module, torch.nn.Linear) or _is_always_f32(model, name):
            roles[name] = "other"
        elif name in tied or module not in inside_base or module in outputs:
            roles[name] = "head"
        elif module in encoders:
            roles[name] = "encoder"
        else:
            roles[name] = "linear" if _indices(name) else "head"
    return roles


def _is_stack_of_experts(name, module):
    ranks = [each.ndim for each in module.parameters(recurse=False)]
    is_named_so = "expert" in f"{name} {type(module).__name__}".lower()
    return is_named_so and (3 in ranks or ranks.count(2) > 1)  # DBRX joins its experts into tall matrices


def _count(experts):
    stacks = [each for each in experts.parameters(recurse=False) if each.ndim == 3]
    return len(stacks[0]) if stacks else len(list(experts.children()))


def _is_always_f32(model, name):
    return any(f".{part}." in f".{name}.weight." for part in model._keep_in_fp32_modules_strict or ())


def _is_in_router(name, modules):
    owners = [modules[name], modules[name.rpartition(".")[0]]]
    return any(re.search("Router|Gating|TopkGate|MoEGate", type(each).__name__, re.IGNORECASE) for each in owners)


def _encoders(model, parts):
    """Return the modules of a multimodal model that are not part of its language model."""
    config = getattr(model.config, "thinker_config", model.config)
    if model.config.model_type in tiny.VISION:
        return set()

    def modules_of(*names):
        kinds = [type(getattr(config, name)) for name in names if getattr(config, name, None) is not None]
        return {module for part in parts if type(part.config) in kinds for module in part.modules()}

    if language_model := modules_of("text_config"):
        return set(model.modules()) - language_model
    return modules_of("vision_config", "audio_config", "codec_config", "audio_encoder", "text_encoder")
