"""The simulated driver: the cards, each thread's current card and streams, and host waits."""

import atexit
import ctypes
import threading
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch

# Each card's compute capability. bfloat16 needs 8.0.
CAPABILITIES = [(8, 0), (8, 0)]
CARDS = [torch.device("cuda", index) for index in range(len(CAPABILITIES))]
# The cards on which this process has a context, which on a real one takes some hundred MB.
CONTEXTS = set()
_debugging = SimpleNamespace(mode="default")


class _Current(threading.local):
    def __init__(self):
        self.card = 0
        self.streams = {}


_current = _Current()


class Stream:
    """A queue of work on a card. The work is done at once, but the stream remembers what it has waited for.

    Attributes:
        operations: how many have been queued.
        awaited: for other streams, how many of their operations this one has waited for.
    """

    def __init__(self, device=None):
        self.device = card(device)
        self.operations = 0
        self.awaited = {}

    def wait_stream(self, other):
        self.awaited[other] = other.operations

    def is_capturing(self):
        return False

    def __enter__(self):
        self._outer = current_stream(self.device)
        _current.streams[self.device.index] = self

    def __exit__(self, *_):
        _current.streams[self.device.index] = self._outer


def card(device=None):
    """Return the device for a number or a device. Without a number, it is the thread's current card."""
    index = getattr(device, "index", device)
    return CARDS[_current.card if index is None else index]


DEFAULT_STREAMS = [Stream(device) for device in CARDS]


def current_stream(device=None):
    index = card(device).index
    return _current.streams.get(index, DEFAULT_STREAMS[index])


def wait_for_card(cause):
    """Note that the host waits for a card, which is an error under `set_sync_debug_mode("error")`."""
    if _debugging.mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")


def _set_device(device):
    _current.card = card(device).index
    CONTEXTS.add(_current.card)  # As since CUDA 12.


def _exchange_device(index):
    """Enter or leave a `torch.cuda.device` block. Going back to a card that was never used makes no context."""
    previous = _current.card
    _current.card = previous if index < 0 else index
    return previous


def _set_stream(stream):
    _set_device(stream.device)
    _current.streams[stream.device.index] = stream


def _pin_memory(tensor):
    CONTEXTS.add(_current.card)
    return tensor.clone()


def _properties(device=None):
    major, minor = CAPABILITIES[card(device).index]
    return SimpleNamespace(name="simulated", major=major, minor=minor, total_memory=2**34, multi_processor_count=64)


def _nothing(*_, **__):
    return None


CUDA_FUNCTIONS = {
    "_lazy_init": _nothing,
    "is_available": lambda: True,
    "device_count": lambda: len(CAPABILITIES),
    "get_arch_list": lambda: ["sm_75", "sm_80"],
    "get_device_properties": _properties,
    "current_device": lambda: _current.card,
    "set_device": _set_device,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "Stream": Stream,
    "current_stream": current_stream,
    "set_stream": _set_stream,
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda device=None: wait_for_card("synchronize"),
    "set_sync_debug_mode": lambda mode: setattr(_debugging, "mode", mode),
    # Random numbers come from the CPU's generator.
    "manual_seed_all": _nothing,
    "get_rng_state": _nothing,
    "set_rng_state": _nothing,
}
ACCELERATOR_FUNCTIONS = {
    "is_available": lambda: True,
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: _current.card,
    "set_device_index": _set_device,
    "device_index": torch.cuda.device,
    "current_stream": current_stream,
}


def install():
    import_module(
        "torch._dynamo"
    )  # It lists the real functions as it loads, which an optimizer would make it do later.
    vars(torch.cuda).update(CUDA_FUNCTIONS)
    vars(torch.accelerator).update(ACCELERATOR_FUNCTIONS)
    torch.Tensor.pin_memory = _pin_memory
    torch.backends.cudnn.enabled = False
    torch._C._ensureCUDADeviceGuardSet()  # Switching devices in C++ then does nothing.
    _claim_primary_contexts()


# In C++'s table of a class's virtual methods, two words precede the first. hasPrimaryContext follows two destructors,
# isBuilt and isAvailable: see ATen/detail/AcceleratorHooksInterface.h in torch's include folder.
HEADER_WORDS = 2
HAS_PRIMARY_CONTEXT = 4
_method_table = (ctypes.c_void_p * 96)()
_return_true = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)


def _claim_primary_contexts():
    """Override `CUDAHooks::hasPrimaryContext`, through which autograd would ask the real driver."""
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    get_cuda_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_cuda_hooks.restype = ctypes.c_void_p
    table_pointer = ctypes.c_void_p.from_address(get_cuda_hooks())
    header_bytes = HEADER_WORDS * ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(_method_table, table_pointer.value - header_bytes, ctypes.sizeof(_method_table))
    _method_table[HEADER_WORDS + HAS_PRIMARY_CONTEXT] = ctypes.cast(_return_true, ctypes.c_void_p)
    # C++ calls the destructor after Python has freed our table.
    atexit.register(setattr, table_pointer, "value", table_pointer.value)
    table_pointer.value = ctypes.addressof(_method_table) + header_bytes
