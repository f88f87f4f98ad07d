"""Which sections and keys a cfg may hold."""

from models.cfg import Section
from models.errors import did_you_mean

_READ = {
    "net": "width height channels letter_box branch_at",
    "backbone": "model pretrained",
    "convolutional": "filters size stride stride_x stride_y pad padding groups dilation batch_normalize cbn activation",
    "maxpool": "size stride stride_x stride_y padding",
    "avgpool": "",
    "route": "layers groups group_id",
    "shortcut": "from activation",
    "upsample": "stride scale",
    "scale_channels": "from scale_wh activation",
    "sam": "from activation",
    "reorg3d": "stride",
    "dropout": "probability",
    "empty": "",
    "yolo": "task classes num mask anchors scale_x_y new_coords box_voting",
    "classify": "task classes",
}

# Darknet's schedule, augmentation, loss and NMS settings. They leave the network's outputs as they are.
_UNUSED = {
    "net": """batch subdivisions max_batches momentum decay burn_in power policy steps scales step scale gamma adam b1
        b2 eps learning_rate_min sgdr_cycle sgdr_mult seq_scales hue saturation exposure flip angle aspect mosaic
        mosaic_bound mixup cutmix blur gaussian_noise ema_alpha loss_scale use_cuda_graph optimized_memory max_crop
        min_crop label_smooth_eps resize_step dynamic_minibatch adversarial_lr attention max_chart_loss
        workspace_size_limit_mb weights_reject_freq equidistant_point badlabels_rejection_percentage
        num_sigmas_reject_badlabels""",
    "maxpool": "pad",
    "dropout": "dropblock dropblock_size_rel dropblock_size_abs",
    "yolo": """jitter resize random max ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer
        obj_normalizer cls_normalizer delta_normalizer uc_normalizer max_delta counters_per_class objectness_smooth
        label_smooth_eps focal_loss nms_kind beta_nms beta1 show_details""",
}
_ON_ANY_LAYER = "name stopbackward learning_rate onlyforward dont_update train_only_bn burnin_update"

# These would change the outputs and are not built. Each is accepted when it is switched off.
_REFUSED_KEYS = """xnor binary bin_output antialiasing share_index flipped coordconv sway rotate stretch stretch_sway
    weights_type weights_normalization reverse maxpool_depth out_channels dontload dontloadscales embedding_layer map"""
_REFUSED_SECTIONS = """region detection gaussian_yolo reorg local_avgpool local_avg connected conn softmax soft cost
    crnn rnn lstm gru conv_lstm contrastive batchnorm normalization lrn local crop activation implicit implicit_add
    implicit_mul history"""


def check_keys(section: Section) -> None:
    """Refuse a section or key that is unknown, or known and not built."""
    if section.kind in _REFUSED_SECTIONS.split():
        raise section.error("is a Darknet section that multiyolo does not build.")
    if section.kind not in _READ:
        raise section.error(f"is not a known section.{did_you_mean(section.kind, _READ)}")
    known = f"{_READ[section.kind]} {_UNUSED.get(section.kind, '')} {_ON_ANY_LAYER}".split()
    for key, value in section.options.items():
        if key in _REFUSED_KEYS.split():
            if key == "share_index" or value.lower() not in ("0", "none"):
                raise section.error(f"{key}={value} changes the result, and multiyolo does not build it.", key)
        elif key not in known:
            raise section.error(f"has no key '{key}'.{did_you_mean(key, known)}", key)
