"""The own arguments of the classes that take both text and images, by their names."""

# ruff: noqa: C408 - these are the keywords of calls
from typing import Any

from keras_hub import layers, models
from keras_hub.src.models.gemma3n.gemma3n_audio_encoder import Gemma3nAudioEncoder
from keras_hub.src.models.qwen3_5.qwen3_5_vision_encoder import Qwen3_5VisionEncoder
from keras_hub.src.models.vae.vae_backbone import VAEBackbone

from tools.probe.keras_hub.recipes.sizes import IMAGE, LENGTH, VOCABULARY, WIDTH, ConfigOf, Tiny
from tools.probe.keras_hub.recipes.text import POST_NORMS, SOFT_CAPS, T5_GEMMA, WINDOW


def _blip2(language_model: type, **arguments: Any) -> dict[str, Any]:
    flags = dict.fromkeys(("use_patch_bias", "use_class_token", "use_mha_bias", "use_mlp_bias"), True)
    return dict(
        vision_encoder=Tiny(models.BLIP2VisionEncoder, dropout_rate=0.0, initializer_range=0.02, **flags),
        qformer=Tiny(models.BLIP2QFormer, num_query_tokens=3, vision_dim=WIDTH, cross_attention_frequency=1),
        language_model=Tiny(language_model, num_query_tokens=3, qformer_hidden_dim=WIDTH, **arguments),
    )


def _two_towers(family: str) -> dict[str, Any]:
    return dict(
        vision_encoder=Tiny(getattr(models, f"{family}VisionEncoder")),
        text_encoder=Tiny(getattr(models, f"{family}TextEncoder")),
    )


def _gemma3n() -> dict[str, Any]:
    audio_encoder = Tiny(
        Gemma3nAudioEncoder,
        input_feat_size=8,
        sscp_conv_channel_size=[4, 4],
        sscp_conv_kernel_size=[(3, 3), (3, 3)],
        sscp_conv_stride_size=[(2, 2), (2, 2)],
        sscp_conv_group_norm_eps=1e-5,
        num_hidden_layers=1,
        rms_norm_eps=1e-6,
        gradient_clipping=100.0,
        residual_weight=0.5,
        attention_chunk_size=2,
        num_attention_context_right=0,
        num_attention_context_left=3,
        attention_logit_cap=50.0,
        conv_kernel_size=3,
        reduction_factor=1,
    )
    return dict(
        text_vocab_size=VOCABULARY,
        text_hidden_size=WIDTH,
        num_hidden_layers=1,
        pad_token_id=0,
        intermediate_size=[24],
        hidden_activation="gelu_approximate",
        layer_types=["sliding_attention"],
        sliding_window=5,
        rope_theta=10000.0,
        max_position_embeddings=512,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=4,
        altup_num_inputs=2,
        laurel_rank=2,
        activation_sparsity_pattern=[0.5],
        vision_encoder_config=ConfigOf(Tiny(models.MobileNetV5Backbone)),
        vision_hidden_size=WIDTH,
        vision_soft_tokens_per_image=4,
        vision_vocab_offset=VOCABULARY - 8,
        vision_vocab_size=4,
        image_token_id=VOCABULARY - 8,
        audio_encoder_config=ConfigOf(audio_encoder),
        audio_hidden_size=WIDTH,
        audio_soft_tokens_per_image=4,
        audio_vocab_offset=VOCABULARY - 4,
        audio_vocab_size=4,
        audio_token_id=VOCABULARY - 4,
    )


def _gemma4() -> dict[str, Any]:
    return dict(
        num_layers=2,
        sliding_window_size=5,
        sliding_window_pattern=2,
        hidden_size_per_layer_input=4,
        global_rope_partial_rotary_factor=0.5,
        vision_encoder=Tiny(models.Gemma4VisionEncoder, pool_size=2, position_embedding_size=8),
        **SOFT_CAPS,
    )


def _sam3() -> dict[str, Any]:
    return dict(
        vision_encoder=Tiny(
            layers.SAM3VisionEncoder,
            num_layers=2,
            fpn_hidden_dim=WIDTH,
            fpn_scale_factors=[4.0, 2.0, 1.0, 0.5],
            pretrain_image_shape=IMAGE,
            window_size=2,
            global_attn_indexes=[1],
        ),
        text_encoder=Tiny(layers.SAM3TextEncoder),
        geometry_encoder=Tiny(layers.SAM3GeometryEncoder, roi_size=2),
        detr_encoder=Tiny(layers.SAM3DetrEncoder),
        detr_decoder=Tiny(layers.SAM3DetrDecoder, num_queries=4),
        mask_decoder=Tiny(layers.SAM3MaskDecoder, num_upsampling_stages=3),
    )


def _stable_diffusion() -> dict[str, Any]:
    return dict(
        mmdit_patch_size=2,
        mmdit_hidden_dim=WIDTH,
        mmdit_num_layers=1,
        mmdit_num_heads=2,
        mmdit_position_size=16,
        mmdit_qk_norm="rms_norm",
        mmdit_dual_attention_indices=None,
        vae=Tiny(
            VAEBackbone,
            encoder_num_filters=[32] * 4,
            encoder_num_blocks=[1] * 4,
            decoder_num_filters=[32] * 4,
            decoder_num_blocks=[1] * 4,
            sampler_method="mode",
            name="vae",
        ),
        clip_l=Tiny(models.CLIPTextEncoder, intermediate_output_index=-1, name="clip_l"),
        clip_g=Tiny(models.CLIPTextEncoder, intermediate_output_index=-1, name="clip_g"),
        image_shape=IMAGE,
    )


RECIPES = {
    "BLIP2Backbone": _blip2(models.BLIP2CustomOPT, max_sequence_length=128),
    "BLIP2Seq2SeqLM": dict(backbone=Tiny(models.BLIP2Backbone, **_blip2(models.BLIP2FlanT5))),
    "CLIPBackbone": _two_towers("CLIP"),
    "CLIPVisionEncoder": dict(image_shape=IMAGE),
    "FluxBackbone": dict(
        input_channels=4,
        mlp_ratio=2.0,
        depth=1,
        depth_single_blocks=1,
        axes_dim=[2, 2, 4],
        theta=10000,
        use_bias=True,
        guidance_embed=True,
        image_shape=(6, 4),
        text_shape=(5, 8),
        image_ids_shape=(6, 3),
        text_ids_shape=(5, 3),
        y_shape=(8,),
    ),
    "Gemma3Backbone": dict(
        vision_encoder=Tiny(models.Gemma3VisionEncoder, pool_size=2), **WINDOW, **POST_NORMS
    ),
    "Gemma3TextEmbedder": dict(backbone=Tiny(models.Gemma3Backbone, vision_encoder=None)),
    "Gemma3nBackbone": _gemma3n(),
    "Gemma4AssistantCausalLM": dict(
        backbone=Tiny(models.Gemma4Backbone, vision_encoder=None, vocabulary_size=64),
        backbone_hidden_size=WIDTH,
        num_centroids=4,
        centroid_intermediate_top_k=2,
        use_ordered_embeddings=True,
    ),
    "Gemma4Backbone": _gemma4(),
    "MetaCLIP2Backbone": _two_towers("MetaCLIP2"),
    "MetaCLIP2VisionEncoder": dict(image_shape=IMAGE),
    "PaliGemmaBackbone": dict(
        vit_patch_size=8, vit_num_heads=2, vit_hidden_dim=WIDTH, vit_num_layers=1, vit_intermediate_dim=24
    ),
    "PARSeqBackbone": dict(
        image_encoder=Tiny(models.ViTBackbone, use_class_token=False),
        max_label_length=11,
        num_decoder_layers=1,
        num_decoder_heads=2,
        decoder_mlp_dim=24,
    ),
    "PARSeqCausalLM": dict(compile=False),  # Its default loss needs a tokenizer.
    "Qwen3_5CausalLM": dict(
        backbone=Tiny(
            models.Qwen3_5Backbone,
            vision_encoder=Tiny(
                Qwen3_5VisionEncoder, depth=1, patch_size=4, out_hidden_size=WIDTH, num_position_embeddings=16
            ),
            mrope_section=[1, 1, 0],
        )
    ),
    "SAM3PromptableConceptBackbone": _sam3(),
    "SigLIPBackbone": _two_towers("SigLIP"),
    "SigLIPTextEncoder": dict(max_sequence_length=LENGTH),  # It takes no other length.
    "SigLIPVisionEncoder": dict(image_shape=IMAGE),
    "StableDiffusion3Backbone": _stable_diffusion(),
    "T5Gemma2Backbone": dict(
        vision_encoder=Tiny(models.Gemma3VisionEncoder, pool_size=2), eoi_token_index=3, **T5_GEMMA
    ),
    "VideoPrismBackbone": dict(
        num_frames=2,
        num_spatial_layers=1,
        num_temporal_layers=1,
        num_auxiliary_layers=1,
        vocabulary_size=VOCABULARY,
        num_text_layers=1,
        attention_logit_soft_cap=5.0,
        image_shape=IMAGE,
    ),
}
