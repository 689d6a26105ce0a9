"""Mixed precision: `autocast` chooses dtypes, and `GradScaler` protects small gradients."""

from minigrad._system.lacking import explain_in_module as _explain_in_module
from minigrad.amp._autocast import autocast, custom_bwd, custom_fwd, is_autocast_available
from minigrad.amp._scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]


_explain_in_module(__name__)
