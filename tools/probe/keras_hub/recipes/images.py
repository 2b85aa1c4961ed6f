"""The own arguments of the classes that take images, by their names."""

# ruff: noqa: C408 - these are the keywords of calls
from typing import Any

from keras_hub import layers, models
from keras_hub.src.models.mobilenetv5.mobilenetv5_builder import convert_arch_def_to_stackwise

from tools.probe.keras_hub.recipes.sizes import IMAGE, SIDE, SIZES, WIDTH, Tiny


def _resnet(stages: int, **arguments: Any) -> Tiny:
    """Build a ResNet whose pyramid has the levels from P2 to P(stages + 1)."""
    return Tiny(
        models.ResNetBackbone,
        stackwise_num_filters=[64] + [8] * (stages - 1),
        stackwise_num_blocks=[1] * stages,
        stackwise_num_strides=[1] + [2] * (stages - 1),
        block_type="basic_block",
        **arguments,
    )


def _d_fine() -> dict[str, Any]:
    stages = ["stage1", "stage2"]
    return dict(
        backbone=Tiny(models.HGNetV2Backbone, out_features=stages),
        out_features=stages,
        decoder_in_channels=[WIDTH, WIDTH],
        encoder_in_channels=[16, 24],
        feat_strides=[4, 8],
        num_feature_levels=2,
        encode_proj_layers=[1],
        num_labels=SIZES["num_classes"],
        num_denoising=0,
        learn_initial_query=False,
        num_queries=6,
        anchor_image_size=(SIDE, SIDE),
        image_shape=IMAGE,
        encoder_ffn_dim=24,
        num_encoder_layers=1,
        hidden_expansion=0.5,
        depth_multiplier=0.34,
        eval_idx=-1,
        num_decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=24,
        decoder_n_points=[2, 2],
        lqe_hidden_dim=8,
        num_lqe_layers=2,
    )


def _sam() -> dict[str, Any]:
    return dict(
        image_encoder=Tiny(models.ViTDetBackbone),
        prompt_encoder=Tiny(
            layers.SAMPromptEncoder,
            hidden_size=WIDTH,
            image_embedding_size=(4, 4),
            input_image_size=(SIDE, SIDE),
        ),
        mask_decoder=Tiny(layers.SAMMaskDecoder, embedding_dim=WIDTH, iou_head_hidden_dim=8),
    )


RECIPES = {
    "BASNetBackbone": dict(image_encoder=_resnet(4), num_classes=1, image_shape=IMAGE),
    "CSPNetBackbone": dict(
        stem_filters=8,
        stem_kernel_size=3,
        stem_strides=2,
        stackwise_depth=[1, 1],
        stackwise_strides=[1, 2],
        stackwise_num_filters=[16, 16],
        block_type="dark_block",
        stage_type="csp",
        expand_ratio=[2.0, 2.0],
    ),
    "DFineBackbone": _d_fine(),
    "DeepLabV3Backbone": dict(
        image_encoder=_resnet(2),
        low_level_feature_key="P2",
        spatial_pyramid_pooling_key="P3",
        upsampling_size=2,
        dilation_rates=[2, 3],
        projection_filters=8,
    ),
    "DenseNetBackbone": dict(stackwise_num_repeats=[1, 1], growth_rate=4),
    "DepthAnythingBackbone": dict(
        image_encoder=Tiny(models.DINOV2Backbone, num_layers=2, apply_layernorm=True),
        reassemble_factors=[2, 1],
        neck_hidden_dims=[8, 8],
        fusion_hidden_dim=8,
        head_hidden_dim=8,
        head_in_index=-1,
        feature_keys=["stage1", "stage2"],
    ),
    "DepthAnythingDepthEstimator": dict(depth_estimation_type="metric", max_depth=10.0),
    "DINOV2Backbone": dict(image_shape=IMAGE, position_embedding_shape=IMAGE, num_register_tokens=2),
    "DINOV3Backbone": dict(image_shape=IMAGE),
    "EfficientNetBackbone": dict(
        stackwise_width_coefficients=[1.0, 1.0],
        stackwise_depth_coefficients=[1.0, 1.0],
        stackwise_kernel_sizes=[3, 3],
        stackwise_num_repeats=[1, 1],
        stackwise_input_filters=[8, 8],
        stackwise_output_filters=[8, 16],
        stackwise_expansion_ratios=[1, 2],
        stackwise_squeeze_and_excite_ratios=[0.0, 0.25],
        stackwise_strides=[1, 2],
        stackwise_block_types=["fused", "v1"],
    ),
    "HGNetV2Backbone": dict(
        depths=[1, 1],
        embedding_size=8,
        hidden_sizes=[16, 24],
        stem_channels=[3, 8, 8],
        hidden_act="relu",
        use_learnable_affine_block=True,
        stackwise_stage_filters=[[8, 8, 16, 1, 1, 3], [16, 8, 24, 1, 1, 3]],
        apply_downsample=[False, True],
        use_lightweight_conv_block=[False, True],
    ),
    "MiTBackbone": dict(
        image_shape=IMAGE,
        num_layers=2,
        hidden_dims=[8, 16],
        layerwise_depths=[1, 1],
        layerwise_num_heads=[1, 2],
        layerwise_sr_ratios=[2, 1],
        layerwise_patch_sizes=[7, 3],
        layerwise_strides=[4, 2],
        max_drop_path_rate=0.1,
    ),
    "MobileNetBackbone": dict(
        stackwise_expansion=[[16, 24]],
        stackwise_num_blocks=[2],
        stackwise_num_filters=[[8, 8]],
        stackwise_kernel_size=[[3, 5]],
        stackwise_num_strides=[[2, 1]],
        stackwise_se_ratio=[[None, 0.25]],
        stackwise_activation=[["relu", "hard_swish"]],
        stackwise_padding=[[1, 2]],
        output_num_filters=WIDTH,
        depthwise_filters=8,
        depthwise_stride=2,
        depthwise_residual=False,
        last_layer_filter=WIDTH,
        squeeze_and_excite=0.5,
    ),
    "MobileNetImageClassifier": dict(num_features=WIDTH),
    "MobileNetV5Backbone": dict(
        **convert_arch_def_to_stackwise(
            [["er_r1_k3_s2_e2_c8"], ["uir_r1_a3_k3_s2_e2_c16", "mqa_r1_k3_h2_v2_s1_d8_c16"]]
        ),
        stem_size=8,
        num_features=WIDTH,
        msfa_output_resolution=2,
        image_shape=IMAGE,
    ),
    "MobileNetV5ImageClassifier": dict(head_hidden_size=WIDTH),
    "ResNetBackbone": dict(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[7],
        stackwise_num_filters=[64, 8],  # KerasHub insists on the first
        stackwise_num_blocks=[1, 1],
        stackwise_num_strides=[1, 2],
        block_type="bottleneck_block",
    ),
    "RetinaNetBackbone": dict(image_encoder=_resnet(3), min_level=3, max_level=4, use_p5=False),
    "RetinaNetObjectDetector": dict(pre_logits_num_conv_layers=1),
    "SAMBackbone": _sam(),
    "SegFormerBackbone": dict(image_encoder=Tiny(models.MiTBackbone), projection_filters=8),
    "SwinTransformerBackbone": dict(embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "VGGBackbone": dict(stackwise_num_repeats=[1, 1], stackwise_num_filters=[8, 8]),
    "VGGImageClassifier": dict(pooling_hidden_dim=WIDTH),
    "ViTDetBackbone": dict(
        image_shape=IMAGE,
        patch_size=8,
        num_layers=2,
        global_attention_layer_indices=[1],
        num_output_channels=WIDTH,
        window_size=3,
    ),
    "XceptionBackbone": dict(
        stackwise_conv_filters=[[8, 8], [8, 16], [16, 16]], stackwise_pooling=[False, True, False]
    ),
}
