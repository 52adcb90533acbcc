"""Counts the floating-point operations of matrix products, convolutions, attention and LSTMs."""

import time
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_SIDE = 2048


class Counter(TorchDispatchMode):
    """Unlike `FlopCounterMode`, it sets no hooks on modules, and knows the CPU's own kernels."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
            backward = name.endswith("backward")
            self.flops += (10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2]
        elif name.startswith("mkldnn_rnn_layer"):
            steps = args[0].numel() // args[0].shape[-1]
            self.flops += (4 if name.endswith("backward") else 2) * steps * (args[1].numel() + args[2].numel())
        elif name == "convolution_backward":
            gradient, signal, weight, transposed, wanted = (args[place] for place in (0, 1, 2, 7, 10))
            self.flops += 2 * (signal if transposed else gradient).numel() * weight[0].numel() * sum(wanted[:2])
        elif name == "_linear_pointwise" or name == "addmm_":
            self.flops += 2 * result.numel() * args[1].shape[1]
        elif func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def matrix_rate(device: str) -> tuple[float, str]:
    """Return the FLOP/s of the fastest large product, in float32 on a CPU and float16 on a GPU, and the hardware."""
    cuda = device == "cuda"
    side, dtype = (4 * _SIDE, torch.float16) if cuda else (_SIDE, torch.float32)
    first, second, product = torch.randn(3, side, side, device=device, dtype=dtype)
    products = [lambda: torch.mm(first, second, out=product)]
    if not cuda:  # through oneDNN, which on some processors is far faster than the library that `mm` calls
        image = first.view(1, side, 1, side).permute(0, 3, 1, 2)
        products.append(lambda: torch.nn.functional.conv2d(image, second[..., None, None])[0, 0])
    times = []
    for multiply in products * 12:
        began = time.perf_counter()
        multiply()[0, 0].item()
        times.append(time.perf_counter() - began)
    cpu = f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}"
    return 2 * side**3 / min(times), f"{torch.cuda.get_device_name() if cuda else cpu}, torch {torch.__version__}"
