"""Each file holds one part that is fitted to frozen latents, with its settings and loss. Importing it registers it."""

from plannable.heads.anchors import Anchors
from plannable.heads.base import Head, Heads, fit_heads
from plannable.heads.decoder import SensorDecoder
from plannable.heads.distances import TRM, Reach
from plannable.heads.endings import Endings
from plannable.heads.image_decoder import ImageDecoder
from plannable.heads.logbook import Logbook
from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.heads.prior import ActionPrior
from plannable.heads.routes import Routes
from plannable.heads.surprise import Surprise
from plannable.heads.uncertainty import Uncertainty
from plannable.heads.value import Value

__all__ = ["TRM", "ActionPrior", "Anchors", "Head", "Heads", "ImageDecoder", "Memory", "Noise", "Reach", "Routes"]
__all__ += ["Endings", "Logbook", "SensorDecoder", "Surprise", "Uncertainty", "Value", "fit_heads"]
