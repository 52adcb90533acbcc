"""Let a module's own code run unchanged, though its layers are spread over the ranks.

Every rank runs that code. A layer is computed where its weights are, and all ranks get its output. That has no
backward and no overlap, but it takes any batch and any order of calls, as validation may need.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from lit_tasks.strategies.pipeline.mesh import Mesh


class Relay:
    def __init__(self, modules: Mapping[nn.Module, int], mesh: Mesh) -> None:
        self._mesh, self._paused = mesh, False
        self._before = {module: vars(module).get("forward") for module in modules}
        for module in self._before:
            relayed = partial(self._call, modules[module], module.forward)
            vars(module)["forward"] = update_wrapper(relayed, module.forward)

    def _call(self, owner: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return forward(*args, **kwargs)
        with self.paused(), torch.no_grad():
            return self._mesh.share(owner, forward(*args, **kwargs) if self._mesh.rank == owner else None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let this rank call its own layers alone."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def remove(self) -> None:
        for module, forward in self._before.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward
