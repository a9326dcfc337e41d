"""Products of stacks of matrices, by the library that is fastest on this processor.

MKL, torch's BLAS, uses AVX-512 only on Intel's processors. On AMD's, numpy's OpenBLAS is two to three times as fast if
it does use AVX-512, and so is oneDNN for large products. Everywhere else torch multiplies.
"""

from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_info
from torch import Tensor

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_MKL_LAGS = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f") and torch._C.has_mkl
_NUMPY_LEADS = any(each.get("architecture") in ("SkylakeX", "Cooperlake") for each in threadpool_info())
# Below this many multiplications, calling oneDNN for each run costs more than it saves.
_LARGE_PRODUCT = 2**22


def add_products(onto: Tensor, left: Tensor, right: Tensor, *, keep: float = 1, rate: float = 1) -> Tensor:
    """Set each matrix of `onto` to keep × itself + rate × left @ right."""
    # An audit's runs have one thread. With more, torch shares the stack out among them.
    lags = _MKL_LAGS and left.is_cpu and left.dtype == torch.float32 and torch.get_num_threads() == 1
    large = left.shape[1] * left.shape[2] * right.shape[2] >= _LARGE_PRODUCT
    if not (lags and (_NUMPY_LEADS or (large and left.is_contiguous() and torch.backends.mkldnn.enabled))):
        return onto.baddbmm_(left, right, beta=keep, alpha=rate)
    found, left = torch.empty_like(onto) if keep else onto, left if rate == 1 else rate * left
    if _NUMPY_LEADS:
        with np.errstate(all="ignore"):
            np.matmul(left.numpy(), right.numpy(force=True), out=found.numpy())
    else:
        for own, first, second in zip(found, left, right.mT, strict=True):
            own.copy_(torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], ""))
    return torch.add(found, onto, alpha=keep, out=onto) if keep else onto
