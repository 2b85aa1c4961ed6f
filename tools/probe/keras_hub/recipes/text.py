"""The own arguments of the classes that take text or sound, by their names."""

# ruff: noqa: C408 - these are the keywords of calls

from tools.probe.keras_hub.recipes.sizes import WIDTH

WINDOW = {"use_sliding_window_attention": True, "sliding_window_size": 5}
SOFT_CAPS = {"attention_logit_soft_cap": 5.0, "final_logit_soft_cap": 3.0}
POST_NORMS = {"use_post_ffw_norm": True, "use_post_attention_norm": True}
T5_GEMMA = {
    "encoder_layer_types": ["sliding_attention"],
    "decoder_layer_types": ["full_attention"],
    "sliding_window": 5,
    "attn_logit_softcapping": 5.0,
    "final_logit_softcapping": 3.0,
}
_QWEN_3_5 = {
    "num_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}

RECIPES = {
    "DebertaV3Backbone": dict(max_sequence_length=64, bucket_size=8),
    "GemmaBackbone": dict(num_layers=2, **WINDOW, **SOFT_CAPS, **POST_NORMS),
    "GPTNeoXBackbone": dict(rotary_percentage=0.5),
    "GptOssBackbone": dict(num_layers=2, sliding_window=5, head_dim=8, rope_scaling_factor=4.0),
    "Llama3Backbone": dict(
        rope_frequency_adjustment_factor=8.0,
        rope_low_freq_factor=1.0,
        rope_high_freq_factor=4.0,
        rope_pretraining_sequence_length=32,
    ),
    "MistralBackbone": dict(sliding_window=5),
    "MixtralBackbone": dict(sliding_window=5),
    "Phi3Backbone": dict(
        max_sequence_length=128,
        pretraining_sequence_length=16,
        rope_scaling_type="su",
        rope_scaling_short_factor=[1.0, 1.2],
        rope_scaling_long_factor=[1.5, 3.0],
    ),
    "QwenBackbone": WINDOW,
    "Qwen3_5Backbone": _QWEN_3_5,
    "Qwen3_5MoeBackbone": _QWEN_3_5,
    "Qwen3MoeBackbone": dict(top_k=2, head_dim=8, norm_top_k_prob=True),
    "QwenMoeBackbone": dict(top_k=2),
    "RWKV7Backbone": dict(num_layers=2, gate_lora=4, mv_lora=4, aaa_lora=4, decay_lora=4),
    "SmolLM3Backbone": dict(
        attention_bias=False,
        attention_dropout=0.0,
        rope_layer_enabled_list=[True],
        layer_types=["attention"],
        mlp_bias=False,
        max_position_embeddings=512,
        rope_theta=10000.0,
        partial_rotary_factor=1.0,
    ),
    "T5GemmaBackbone": T5_GEMMA,
    "MoonshineBackbone": dict(filter_dim=WIDTH),
    "WhisperBackbone": dict(num_mels=8),
}
