"""`QModule`, the old way to compress a whole model."""

from __future__ import annotations

from typing import Any

from torch import nn

from actnn.compat.settings import current_options, swapping
from actnn.compressor import compress, remove
from actnn.runtime.tensors import tensors_in


def _add_inner_name(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Inside another module, loading does not come through `load_state_dict`."""
    moved = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}model.{key[len(prefix) :]}": value for key, value in moved.items()})


class QModule(nn.Module):
    """Compresses `model` as `config` says at each forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"QModule takes a torch.nn.Module, not {type(model).__name__}")
        self.model, self.training = model, model.training
        self._options: dict[str, Any] | None = None
        nn.Module.register_load_state_dict_pre_hook(self, _add_inner_name)
        self._follow_config()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_config()
        with swapping(tensors_in([args, kwargs])):
            return self.model(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model" or name.startswith("__"):
                raise
            return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A new head, say, must reach the model that runs."""
        inner = vars(self).get("_modules", {}).get("model")
        is_ours = (
            inner is None
            or name == "model"
            or name.startswith("_")
            or name in vars(self)
            or hasattr(type(self), name)
        )
        if not is_ours and hasattr(inner, name):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)
        if name == "model" or isinstance(value, nn.Module):
            vars(self)["_has_new_modules"] = True

    def _follow_config(self) -> None:
        options = current_options()
        if not vars(self).pop("_has_new_modules", False) and options == self._options:
            return
        if options is None:
            if self._options is not None:
                remove(self.model)
        else:
            modules = list(self.model.modules())
            present = [
                kind for kind in options["exclude"] if any(isinstance(m, kind) for m in modules)
            ]
            fitted: dict[str, Any] = options | {"exclude": present}
            compress(self.model, **fitted)
        self._options = options
