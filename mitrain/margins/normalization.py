"""Per-example gradients through batch norm in training mode.

There the gradient of a sum over the batch mixes the examples, through the batch's mean and variance. An example's own
Jacobian holds those statistics fixed, whereas the gradient that updates the weights must pass through them. One forward
pass serves both, because each batch norm gets a second backward route that is open only for the former.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mitrain.nn.modules import uses_batch_statistics

Routes = list[Callable[[Tensor], Tensor]]


class _Fork(torch.autograd.Function):
    """Identity on `output`. Until `routes` is cleared, its gradient goes to `_source` through this layer's route.

    It saves no tensors, since gradient checkpointing requires their number to match on recomputation.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, _source: Tensor, routes: Routes) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.routes, ctx.index = routes, len(routes) - 1
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        if ctx.routes and gradient is not None:
            return None, ctx.routes[ctx.index](gradient), None
        return gradient, None, None


@contextmanager
def fixed_batch_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Gradients taken inside treat batch statistics as constants; those taken afterwards, on the same graph, do not."""
    routes: Routes = []

    def fork(module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Any:
        routes.append(partial(_at_fixed_statistics, module, source=arguments[0]))
        return _Fork.apply(output, arguments[0], routes)  # type: ignore[no-untyped-call]

    with ExitStack() as hooks:
        hooks.callback(routes.clear)
        for module in filter(uses_batch_statistics, modules):
            hooks.enter_context(module.register_forward_hook(fork, prepend=True))
        yield


def _at_fixed_statistics(module: Any, gradient: Tensor, source: Tensor) -> Tensor:
    axes = [0, *range(2, source.ndim)]
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    # The gain stays differentiable: a constant one would reward shrinking weights whose scale batch norm undoes.
    variance = (wide - wide.detach().mean(axes, keepdim=True)).square().mean(axes, keepdim=True)
    gain: Tensor = (variance + module.eps).rsqrt()
    return gradient * (gain if module.weight is None else gain * module.weight.view(gain.shape))


@contextmanager
def preserved_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Let an extra forward pass update copies of the running statistics, so that a batch counts once in them."""
    with ExitStack() as originals:
        for module in modules:
            for name, buffer in list(module.named_buffers(recurse=False)) if module.training else []:
                originals.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield
