"""The argument that gave one of torch's layers a size."""

from stepdoctor.facts import ModuleInfo, Setting

POSITIONS = {
    **dict.fromkeys(("in_features", "in_channels", "input_size", "num_features"), 0),
    **dict.fromkeys(("out_features", "out_channels", "embedding_dim", "hidden_size"), 1),
    **dict.fromkeys(("num_embeddings", "normalized_shape", "embed_dim"), 0),
    "num_channels": 1,
}


def size_setting(
    layer: ModuleInfo | None, argument: str, size: object, better: object
) -> Setting | None:
    """None unless the user's own line calls the layer's class."""
    if layer is None:
        return None
    callee = layer.location.code.partition("(")[0] if layer.location else ""
    if argument not in POSITIONS or not (layer.is_builtin and callee.endswith(layer.kind)):
        return None
    return Setting("layer_size", (argument, POSITIONS[argument]), size, better, layer.created_at)
