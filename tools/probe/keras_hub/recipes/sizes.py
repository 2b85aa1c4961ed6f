"""The sizes that all recipes share, and how a recipe asks for a model or a layer as an argument."""

from typing import Any, NamedTuple

VOCABULARY = 61
LENGTH = 12  # of a text
WIDTH = 16
SIDE = 32
IMAGE = (SIDE, SIDE, 3)

_NAMES_BY_SIZE = {
    VOCABULARY: "vocabulary_size vocab_size",
    WIDTH: """hidden_dim hidden_size embedding_dim projection_dim output_dim encoder_hidden_dim
        decoder_hidden_dim""",
    24: """intermediate_dim intermediate_size mlp_dim encoder_intermediate_dim decoder_intermediate_dim
        moe_intermediate_dim shared_expert_intermediate_dim shared_expert_intermediate_size""",
    1: "num_layers num_layers_enc num_layers_dec encoder_num_layers decoder_num_layers",
    2: """num_heads num_key_value_heads encoder_num_heads decoder_num_heads encoder_num_key_value_heads
        decoder_num_key_value_heads top_k""",
    4: """num_query_heads num_attention_heads encoder_num_attention_heads decoder_num_attention_heads
        num_experts""",
    8: "head_dim head_size encoder_head_dim decoder_head_dim patch_size",
    5: "num_classes",
    SIDE: "image_size",
}
SIZES: dict[str, Any] = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
SIZES |= {"image_shape": IMAGE, "preprocessor": None, "dropout": 0.1, "layer_norm_epsilon": 1e-6}


class Tiny:
    """Stands for an instance of a class, which is built with these arguments and the rest of its recipe."""

    def __init__(self, cls: type, **arguments: Any) -> None:
        self.cls, self.arguments = cls, arguments


class ConfigOf(NamedTuple):
    """Stands for the config of an instance."""

    part: Tiny
