"""The networks. Other packages use them through `MODELS` and the interfaces in `base`."""

from .base import Model
from .fcn import FCN
from .rcnn.model import RCNN

MODELS: dict[str, type[Model]] = {"detection": RCNN, "semantic": FCN}  # by task
