"""Which sections and keys a cfg may hold. Each kind of layer lists its own keys."""

import logging
from difflib import get_close_matches
from functools import cache

from models.cfg.section import Section
from models.errors import did_you_mean
from models.graph.tiling import TILING_KEYS, can_be_tiled
from models.layers.kind import SECTIONS

log = logging.getLogger("multiyolo")

_NET_KEYS = """width height channels letter_box letter_box_align letter_box_fill channel_order pixel_max pixel_mean
    pixel_std tile branch_at license"""
# The schedule and augmentation of Darknet and its forks. They leave the network's outputs as they are.
_UNUSED_NET_KEYS = """batch subdivisions max_batches max_epochs momentum decay burn_in power policy steps scales step
    scale gamma adam b1 b2 eps learning_rate_min sgdr_cycle sgdr_mult batches_per_cycle seq_scales hue saturation
    exposure flip angle aspect mosaic mosaic_bound mixup cutmix blur gaussian_noise random random_erase ema_alpha
    loss_scale use_cuda_graph cudnn_half optimized_memory max_crop min_crop max_ratio min_ratio center notruth inputs
    label_smooth_eps resize_step adversarial_lr attention max_chart_loss workspace_size_limit_mb weights_reject_freq
    equidistant_point badlabels_rejection_percentage num_sigmas_reject_badlabels try_fix_nan time_steps track
    augment_speed sequential_subdivisions contrastive contrastive_jit_flip contrastive_color unsupervised"""
_UNUSED_ON_ANY_LAYER = """stopbackward learning_rate onlyforward dont_update train_only_bn burnin_update clip smooth
    truth dontsave dynamic_minibatch assisted_excitation grad_centr dot angle stream wait_stream"""

# These would change the outputs and are not built. Each is accepted when it is switched off.
_REFUSED_KEYS = """xnor binary bin_output antialiasing share_index flipped coordconv sway rotate stretch stretch_sway
    weights_type weights_normalization reverse maxpool_depth maxpool_zero_nonmax out_channels dontload dontloadscales
    numload embedding_layer map deform alpha beta yolo_point"""
_OFF_VALUES = {"share_index": (), "yolo_point": ("0", "none", "center")}
_REFUSED_SECTIONS = """region detection gaussian_yolo reorg local_avgpool local_avg connected conn softmax soft cost
    crnn rnn lstm gru conv_lstm contrastive batchnorm normalization lrn local crop activation implicit implicit_add
    implicit_mul history"""


def check_keys(section: Section) -> None:
    """Refuse a section that is unknown or not built, and a key that would change the outputs or looks misspelt.

    In its own sections Darknet goes on past any other key, and its forks have many. Here such a key gets a warning.
    """
    used, unused = _accepted_keys(section)
    refused = [] if section.kind == "net" else _REFUSED_KEYS.split()
    allows_unknown = section.kind == "net" or SECTIONS[section.kind].in_darknet
    for key, value in section.options.items():
        if key in used or key in unused:
            continue
        if key in refused:
            if value.lower() not in _OFF_VALUES.get(key, ("0", "none")):
                raise section.error(f"{key}={value} changes the result, and multiyolo does not build it.", key)
        elif intended := _intended_key(key, section, [*used, *refused], unused):
            raise section.error(f"has no key '{key}'. Did you mean '{intended}'?", key)
        elif not allows_unknown or key == "task":
            raise section.error(f"has no key '{key}'.", key)
        else:
            _warn_once(section.source, section.kind, key)


def _accepted_keys(section: Section) -> tuple[list[str], list[str]]:
    """The keys that a section's kind reads, and those that it accepts and ignores. An unknown kind is refused."""
    if section.kind == "net":
        used, unused = _NET_KEYS, _UNUSED_NET_KEYS
    elif section.kind in SECTIONS:
        kind = SECTIONS[section.kind]
        unused = kind.unused_keys
        keys = [*kind.accepted_keys(), *(TILING_KEYS if can_be_tiled(section) else ())]
        used = " ".join(key for key in keys if key not in unused.split())
    elif section.kind in _REFUSED_SECTIONS.split():
        raise section.error("is a Darknet section that multiyolo does not build.")
    else:
        hint = did_you_mean(section.kind, ["net", *SECTIONS]) or " If it is your own, load it with --plugins FILE."
        raise section.error(f"is not a known section.{hint}")
    return f"{used} name".split(), f"{unused} {_UNUSED_ON_ANY_LAYER}".split()


def _intended_key(key: str, section: Section, significant: list[str], unused: list[str]) -> str | None:
    """The known key that `key` is probably a mistake for, or None.

    A key that changes the outputs is also recognised by a part, as `size` is in `kernel_size`.
    """
    words = key.split("_")
    key = key[:100]
    absent = [known for known in significant if known not in section.options]
    in_part = [known for known in absent if known in words or (len(key) > 2 and known.startswith(key))]
    is_variant = any(key.startswith(f"{known}_") or key.endswith(f"_{known}") for known in unused)
    near_unused = [] if is_variant else get_close_matches(key, unused, n=1, cutoff=0.8)
    return next(iter(get_close_matches(key, significant, n=1, cutoff=0.7) or in_part or near_unused), None)


@cache
def _warn_once(source: str, kind: str, key: str) -> None:
    log.warning("%s: the key '%s' in [%s] is not known, and is not used.", source, key, kind)
