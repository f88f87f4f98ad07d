"""Tensors on a simulated card, and running torch's operations on them."""

import atexit
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_cuda import rules, runtime

aten = torch.ops.aten
CPU = torch.device("cpu")
SEQUENCES = (list, tuple)


class Origin:
    """The point in a side stream at which a tensor was made, and the streams that `record_stream` has named."""

    def __init__(self, stream):
        stream.operations += 1
        self.stream = stream
        self.operation = stream.operations
        self.recorded = set()

    def require_ready_for(self, stream):
        if stream is not self.stream and stream.awaited.get(self.stream, 0) < self.operation:
            raise RuntimeError("A tensor is read before the stream that makes it has been waited for.")
        if stream is not self.stream and stream not in self.recorded:
            raise RuntimeError("A tensor is read on another stream than its own, without record_stream.")


class CardTensor(torch.Tensor):
    """A tensor whose device is a card. Its values are in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, host.shape, device=device, **layout)

    def __init__(self, host, device):
        runtime.CONTEXTS.add(device.index)
        stream = runtime.current_stream(device)
        self.host = host
        self.origin = None if stream in runtime.DEFAULT_STREAMS else Origin(stream)

    @classmethod
    def __torch_dispatch__(cls, operation, _, arguments=(), options=None):
        return run(operation, arguments, options or {})

    def record_stream(self, stream):
        if self.origin:
            self.origin.recorded.add(stream)

    # torch has no way to do the rest for a subclass, or does it otherwise than for a plain tensor.

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        vars(duplicate).update(vars(self) | vars(duplicate))  # One of these marks a parameter.
        return duplicate


class Interception(TorchDispatchMode):
    """Sees every operation of a thread, also those that make a card's tensor out of none."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled, and hiding from the compiler takes time in every operation.

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        return run(operation, arguments, options or {})


def run(operation, arguments, options):
    """Check an operation as a card would, compute it on the CPU, and put the results on their device."""
    tensors = list(_tensors_in([*arguments, *options.values()]))
    on_cards = [tensor for tensor in tensors if isinstance(tensor, CardTensor)]
    device = options.get("device") or (on_cards[0].device if on_cards else CPU)
    if not on_cards and device.type != "cuda" and operation.overloadpacket is not aten.to:
        return operation(*arguments, **options)
    if rules.has_kernel(operation, "CompositeImplicitAutograd") and not rules.has_kernel(operation, "CUDA"):
        with Interception():  # In inference mode, operations that are made of others arrive whole.
            return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **options)
    if not on_cards and device.type != "cuda":
        return operation(*arguments, **options)

    if not operation.is_view:
        rules.check(operation, arguments, options, tensors)
    for tensor in on_cards:
        if tensor.origin:
            tensor.origin.require_ready_for(runtime.current_stream(tensor.device))

    host_options = {name: _mapped(_on_host, value) for name, value in options.items()}
    if "device" in options:
        host_options["device"] = CPU
    results = _compute(operation, _mapped(_on_host, arguments), host_options)

    inputs = {id(_on_host(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}

    def on_device(result):
        if id(result) in inputs:
            return _changed_in_place(inputs[id(result)])
        if device.type != "cuda":
            return result
        # A view is an inference tensor if its base is, whatever the mode.
        with torch._C._InferenceMode(result.is_inference()):
            return CardTensor(result, runtime.card(device))

    return _mapped(on_device, results)


def _compute(operation, arguments, options):
    """Run the CPU's kernel, so that it gives what a card's would."""
    if operation in (aten._softmax.default, aten._log_softmax.default) and arguments[2]:
        return operation(arguments[0].float(), arguments[1], False)  # Only CUDA has `half_to_float`.
    if operation in (aten.convolution.default, aten.convolution_backward.default) and arguments[0].itemsize == 2:
        results = operation(*_mapped(torch.Tensor.float, arguments))  # cuDNN sums in float32.
        return _mapped(lambda result: result.to(arguments[0].dtype), results)
    return operation(*arguments, **options)


def _changed_in_place(tensor):
    """Return an operation's own argument, which follows its values if those were resized."""
    host = _on_host(tensor)
    if tensor.shape != host.shape or tensor.stride() != host.stride():
        tensor.data = CardTensor(host, tensor.device)
    return tensor


def _on_host(tensor):
    return tensor.host if isinstance(tensor, CardTensor) else tensor


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, SEQUENCES):
            yield from _tensors_in(value)


def _mapped(change, value):
    """Change each tensor in nested lists and tuples. torch's `tree_map` would double the tests' time."""
    if isinstance(value, SEQUENCES):
        return type(value)([_mapped(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _interception_for_this_thread():
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=card)` then copies from the host.
    torch.autograd.set_multithreading_enabled(False)  # Backward passes stay in the thread.
    return Interception()


def install():
    # `Module.to` would otherwise assign to a parameter's `data`, which cannot change its class.
    torch.__future__.set_swap_module_params_on_conversion(True)
    atexit.register(_interception_for_this_thread().__enter__().__exit__, None, None, None)
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_intercepted(thread):
        # A mode that outlives its thread is freed after the join. If Python is exiting by then, the process aborts.
        with _interception_for_this_thread():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_intercepted
