"""A worker's hook around a model that is no engine's."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from kvfill.measure.engines.local import hooks


@contextmanager
def hooked(model, make_hook):
    """Yields a list, which afterwards holds what the hook found."""
    worker, found = SimpleNamespace(get_model=lambda: model, device=torch.device("cuda")), []
    hooks.attach(worker, make_hook)
    hooks.set_steady(worker, True)
    yield found
    found.append(hooks.detach(worker))
