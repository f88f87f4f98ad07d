"""Which sections and keys a cfg may hold. Each kind of layer lists its own keys."""

from models.cfg.section import Section
from models.errors import did_you_mean
from models.layers.kind import SECTIONS

_NET_KEYS = "width height channels letter_box branch_at"
# Darknet's schedule and augmentation. They leave the network's outputs as they are.
_UNUSED_NET_KEYS = """batch subdivisions max_batches momentum decay burn_in power policy steps scales step scale gamma
    adam b1 b2 eps learning_rate_min sgdr_cycle sgdr_mult seq_scales hue saturation exposure flip angle aspect mosaic
    mosaic_bound mixup cutmix blur gaussian_noise ema_alpha loss_scale use_cuda_graph optimized_memory max_crop
    min_crop label_smooth_eps resize_step dynamic_minibatch adversarial_lr attention max_chart_loss
    workspace_size_limit_mb weights_reject_freq equidistant_point badlabels_rejection_percentage
    num_sigmas_reject_badlabels"""
_ON_ANY_LAYER = "name stopbackward learning_rate onlyforward dont_update train_only_bn burnin_update"

# These would change the outputs and are not built. Each is accepted when it is switched off.
_REFUSED_KEYS = """xnor binary bin_output antialiasing share_index flipped coordconv sway rotate stretch stretch_sway
    weights_type weights_normalization reverse maxpool_depth out_channels dontload dontloadscales embedding_layer map"""
_REFUSED_SECTIONS = """region detection gaussian_yolo reorg local_avgpool local_avg connected conn softmax soft cost
    crnn rnn lstm gru conv_lstm contrastive batchnorm normalization lrn local crop activation implicit implicit_add
    implicit_mul history"""


def check_keys(section: Section) -> None:
    """Refuse a section or key that is unknown, or known and not built."""
    known = [*_own_keys(section), *_ON_ANY_LAYER.split()]
    for key, value in section.options.items():
        if key in known:
            continue
        if key not in _REFUSED_KEYS.split():
            raise section.error(f"has no key '{key}'.{did_you_mean(key, known)}", key)
        if key == "share_index" or value.lower() not in ("0", "none"):
            raise section.error(f"{key}={value} changes the result, and multiyolo does not build it.", key)


def _own_keys(section: Section) -> list[str]:
    if section.kind == "net":
        return f"{_NET_KEYS} {_UNUSED_NET_KEYS}".split()
    if section.kind in SECTIONS:
        return SECTIONS[section.kind].accepted_keys()
    if section.kind in _REFUSED_SECTIONS.split():
        raise section.error("is a Darknet section that multiyolo does not build.")
    hint = did_you_mean(section.kind, ["net", *SECTIONS]) or " If it is your own, load it with --plugins FILE."
    raise section.error(f"is not a known section.{hint}")
