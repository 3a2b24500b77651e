"""The keys that the layers do not read, and why each may pass. Any other key is refused."""

from tunefarm.models.darknet.cfg import Section

_HARMLESS_ANYWHERE = "burnin_update clip dont_update learning_rate onlyforward smooth stopbackward train_only_bn"

_HARMLESS = {
    "convolutional": "angle assisted_excitation dot grad_centr reverse stream wait_stream",
    "cost": "noobj ratio scale thresh type",
    "crop": "angle exposure flip saturation shift",
    "dropout": "dropblock dropblock_size_abs dropblock_size_rel probability",
    # Darknet does not read `pad` in a pool, and reads `out_channels` only with `maxpool_depth`.
    "maxpool": "out_channels pad",
    "region": """absolute bias_match class_scale coord_scale focal_loss jitter log mask_scale max noobject_scale
        object_scale random rescore resize sqrt thresh""",
    "route": "stream wait_stream",
    "shortcut": "weights_normalization",
    "softmax": "noloss",
    "yolo": """beta1 cls_normalizer counters_per_class delta_normalizer focal_loss ignore_thresh iou_loss
        iou_normalizer iou_thresh iou_thresh_kind jitter label_smooth_eps max max_delta obj_normalizer
        objectness_smooth random resize show_details truth_thresh uc_normalizer""",
}
"""These steer training or scheduling."""

_NEUTRAL_ANYWHERE = {"dontload": 0.0, "dontloadscales": 0.0}

_NEUTRAL: dict[str, dict[str, float]] = {
    "convolutional": dict.fromkeys(
        [
            "antialiasing",
            "bin_output",
            "binary",
            "coordconv",
            "flipped",
            "rotate",
            "stretch",
            "stretch_sway",
            "sway",
            "xnor",
        ],
        0,
    ),
    "maxpool": {"antialiasing": 0, "maxpool_depth": 0, "maxpool_zero_nonmax": 0},
    "region": {"background": 0, "classfix": 0, "coords": 4},
    "reorg": {"extra": 0, "flatten": 0, "reverse": 0},
    "reorg3d": {"reverse": 0},
    "shortcut": {"alpha": 1, "beta": 1},
    "softmax": {"spatial": 0},
}
"""These change the result, unless they have the value given here."""


def check_keys(section: Section) -> None:
    """Lets a key that nothing has read pass only if it cannot change the result."""
    harmless = f"{_HARMLESS_ANYWHERE} {_HARMLESS.get(section.kind, '')}".split()
    neutral = _NEUTRAL_ANYWHERE | _NEUTRAL.get(section.kind, {})
    for key in section.values:
        if key in section.read_keys or key in harmless:
            continue
        if key not in neutral:
            raise section.error(
                "is not a key that tunefarm handles, and it could change the result. "
                "Check its spelling; remove it only if it matters in training alone.",
                key,
            )
        if section.number(key, 0) != neutral[key]:
            raise section.error(f"changes the result and is not supported; only {key}={neutral[key]:g} is.", key)
