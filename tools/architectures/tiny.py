"""Tiny models of transformers' architectures: few layers, but every kind of layer, and matrices over one block wide."""

import contextlib
import copy
import dataclasses
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

ENCODERS = ["albert", "bart", "bert", "camembert", "deberta-v2", "distilbert", "electra", "ibert", "mbart"]
ENCODERS += ["modernbert", "mpnet", "mt5", "nomic_bert", "roberta", "t5", "xlm-roberta"]
VISION = ["beit", "clip", "deit", "dinov2", "siglip", "swin", "vit"]
SPEECH = ["csm", "hubert", "musicgen_decoder", "wav2vec2", "wavlm", "whisper"]
MULTIMODAL = ["idefics3", "imagegpt", "llava", "llava_next", "mistral3", "paligemma", "qwen2_5_omni"]
MULTIMODAL += ["qwen2_5_omni_thinker", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe"]
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *ENCODERS, *VISION, *SPEECH, *MULTIMODAL})

# The class in which an architecture is usually published is the first of these that it has.
_MAIN_TASKS = ["IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"]
_MAIN_TASKS += ["IMAGE_CLASSIFICATION", "CTC", "TEXT_TO_WAVEFORM"]
_MAIN_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel", "musicgen_decoder": "MusicgenForCausalLM"}
_MAIN_CLASSES |= {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniForConditionalGeneration",
}

LAYERS = 2
VOCABULARY = 384
_NAMES_BY_VALUE = {
    LAYERS: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers num_blocks depth""",
    256: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_dim word_embed_proj_dim lru_width
        out_hidden_size text_hidden_size backbone_hidden_size ple_embed_dim embedding_size input_embedding_size
        output_embedding_size q_lora_rank kv_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_intermediate_size shared_experts_intermediate_size
        moe_shared_expert_intermediate_size pooler_hidden_size projection_dim projection_size""",
    384: """intermediate_size intermediate_size_mlp ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff dff
        d_ff d_inner hidden_dim dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input text_vocab_size
        ngram_vocab_size_base encoder_hash_byte_group_vocab shape_vocab_size""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_kv_heads swa_num_attention_heads
        swa_num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads
        indexer_n_heads index_num_heads num_query_groups num_global_key_value_heads
        num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts""",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    64: "head_dim d_head d_kv dim_head kv_channels",
}
_SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
_SET_IF_NONE = {"head_dim", "num_key_value_heads", "moe_intermediate_size"}
_SET_IF_NONE |= {"num_experts", "n_routed_experts", "num_experts_per_tok", "top_k_experts"}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 16}
_MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
# What the general sizes do not settle, by the model type of a config or of a part of one.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 512},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MULTIMODAL_ROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "cpmant": {"init_std": 0.02},
    "minicpm3": {"initializer_range": 0.02},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_q_lora_rank": 256,
        "swa_kv_lora_rank": 256,
    },
    "gemma3n_text": {"intermediate_size": 384},
    "gemma4_text": {"enable_moe_block": True},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "num_hidden_layers": 2,
        "kv_source_layers": None,
        "mlp_only_layers": [0],
        "index_num_heads": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimi": {"upsample_groups": 256, "num_filters": 8, "codebook_size": 64},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "num_hidden_layers": 3,
        "use_mamba_kernels": False,
    },
    "zaya": {"num_experts_per_tok": 1},
    "blt": {"cross_attn_k": 2},
    "blt_local_encoder": {"hidden_size_global": 256},
    "blt_local_decoder": {"hidden_size_global": 256},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1, 1, 8], "codebook_size": 64, "num_res_blocks": 1},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 300, "<image>": 301}},
    "llama4_text": {"num_hidden_layers": 2, "moe_layers": [0], "no_rope_layers": [1, 0], "layer_types": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "nemotron_h": {"mamba_num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "qwen2_vl_text": _MULTIMODAL_ROPE,
    "qwen2_5_vl_text": _MULTIMODAL_ROPE,
    "qwen2_5_omni_text": _MULTIMODAL_ROPE,
    "swin": {"embed_dim": 128, "depths": [1, 1], "num_heads": [4, 4], "image_size": 56},
}


def main_class(model_type):
    tasks = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _MAIN_TASKS)
    names = [_MAIN_CLASSES.get(model_type), *[task.get(model_type) for task in tasks]]
    name = next(filter(None, [*names, modeling_auto.MODEL_MAPPING_NAMES.get(model_type)]))
    return getattr(transformers, name if isinstance(name, str) else name[0])


def default_config(model_type):
    return transformers.AutoConfig.for_model(model_type)


def tiny_config(model_type, **changes):
    return _shrunk(default_config(model_type), changes)


def _shrunk(default, changes):
    fields = fields_of(default)
    sizes = {
        name: _SIZES[name]
        for name, value in fields.items()
        if name in _SIZES and (type(value) is int or (value is None and name in _SET_IF_NONE))
    }
    if "qk_rope_head_dim" in fields:  # latent attention, whose head_dim is the rotary part
        sizes.pop("head_dim", None)
    sizes |= _fewer_layers(default, fields)
    for name, value in fields.items():
        part_class = default.sub_configs.get(name)
        if value is None and part_class not in (None, transformers.AutoConfig, transformers.PreTrainedConfig):
            value = part_class()
        if name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            sizes[name] = value % 128 + 256
        elif isinstance(value, transformers.PreTrainedConfig):
            sizes[name] = _shrunk(value, changes if name in ("text_config", "thinker_config") else {})
    own_changes = {name: value for name, value in changes.items() if name in fields}
    return type(default)(**sizes | copy.deepcopy(_SPECIAL.get(default.model_type, {})) | own_changes)


def fields_of(config):
    stored = vars(config)
    names = [field.name for field in dataclasses.fields(config)]
    return {name: stored.get(config.attribute_map.get(name, name)) for name in names}


def _fewer_layers(default, fields):
    """Cut the lists that have an item for each layer, so that every combination of layer types remains."""
    count = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        count = default.num_hidden_layers
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == count}
    if not lists or count <= 3:
        return {}
    kinds = {repr([value[layer] for value in lists.values()]): layer for layer in range(count)}
    kept = sorted(kinds.values())[-4:] if len(kinds) > 1 else range(LAYERS)
    sizes = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    return sizes | {name: len(kept) for name in ("num_hidden_layers", "num_layers") if fields.get(name) == count}


def tiny_model(model_type):
    torch.manual_seed(0)
    config = tiny_config(model_type)
    with torch.device("meta"):
        if (size := main_class(model_type)(config).num_parameters()) > 50_000_000:
            raise ValueError(f"The model still has {size} parameters.")
    model = main_class(model_type)._from_config(config, dtype=torch.bfloat16).eval()
    for module in model.modules():
        # Gemma leaves the scale of attention to the weights of this norm, which start at 1 and make it chaotic.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model


def outputs_of(model):
    """Run the model on a fixed input, and return its logits or else its last hidden state."""
    random = torch.Generator().manual_seed(0)
    config = model.config
    model = getattr(model, "thinker", model)
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, 250, (1, 16), generator=random)
    codebooks = getattr(config, "decoder", config).num_codebooks if "musicgen" in config.model_type else 1
    inputs = {"use_cache": False} if "use_cache" in accepted else {}
    if config.model_type in VISION:
        size = getattr(config, "vision_config", config).image_size
        inputs["pixel_values"] = torch.randn(1, 3, size, size, generator=random).bfloat16()
    if model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(
            1, config.num_mel_bins, 2 * config.max_source_positions, generator=random
        ).bfloat16()
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 2000, generator=random).bfloat16()
    elif "input_ids" in accepted:
        inputs["input_ids"] = tokens.repeat(1 if config.is_encoder_decoder else codebooks, 1)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens.repeat(codebooks, 1)
    with torch.no_grad():
        found = model(**inputs)
    names = ("logits", "text_embeds", "last_hidden_state")
    return next(found[name] for name in names if name in found).float().nan_to_num(torch.nan, 0, 0)
