"""What a card does with an operation, apart from computing it: which it refuses, and for which the host waits."""

from functools import cache

import torch

from tests.simulated_cuda import runtime

COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# These take no CPU scalar beside a card's tensors, as other operations do.
JOINS = {"cat", "stack"}
KERNELS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# torch's own tags for operations whose result, or its shape, the host has to read from the device.
READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@cache
def has_kernel(operation, *keys):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key) for key in keys)


def check(operation, arguments, options, tensors):
    """Raise where a card would, and report a host wait. `tensors` are all those among the arguments and options."""
    name = operation.overloadpacket.__name__
    if not has_kernel(operation, *KERNELS):
        raise NotImplementedError(f"Could not run '{operation}' with arguments from the 'CUDA' backend.")
    if name in COPIES:
        waits = _copy_waits(arguments, options, tensors)
    elif name in INDEXING:
        _require_one_card(name, [arguments[0], *(tensor for tensor in tensors if tensor.is_cuda)])
        _require_one_card(name, [arguments[0], *(value for value in arguments[2:3] if value.ndim)])
        waits = _indexing_waits(*arguments[1:3])
    else:
        if "device" not in options:
            _require_one_card(name, [tensor for tensor in tensors if tensor.is_cuda or tensor.ndim or name in JOINS])
        waits = name == "nms" or (READING_TAGS.intersection(operation.tags) and "output_size" not in options)
    if waits:
        runtime.wait_for_card(name)


def _require_one_card(name, tensors):
    devices = {str(tensor.device) for tensor in tensors}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {sorted(devices)}.")


def _copy_waits(arguments, options, tensors):
    """A copy to or from the host blocks, unless it is asked not to."""
    non_blocking = options.get("non_blocking") or any(arguments[2:])
    target = options.get("device") or tensors[0].device
    involves_host = target.type == "cpu" or any(tensor.is_cpu for tensor in tensors)
    return involves_host and not non_blocking and tensors[0].numel() > 0


def _indexing_waits(indices, value=None):
    """A mask is counted, and whatever is on the host is copied. Only filling under one mask does neither."""
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype == torch.bool]
    has_host_value = value is not None and value.is_cpu
    if has_host_value and len(masks) == len(indices) == 1 and masks[0].is_cuda:
        return False
    return has_host_value or bool(masks) or any(index.is_cpu and index.numel() for index in indices)
