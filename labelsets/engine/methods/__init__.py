"""The methods of training with C⁻."""

from ...errors import LabelsetsError
from .base import Method
from .baselines import Baseline, Marginal, Mhc, Separate
from .eps_mhc import EpsMhc
from .knn import Knn
from .teacher import Teacher

METHODS: dict[str, type[Method]] = {
    "baseline": Baseline,
    "separate": Separate,
    "mhc": Mhc,
    "eps-mhc": EpsMhc,
    "knn": Knn,
    "marginal": Marginal,
    "teacher": Teacher,
}


def get_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise LabelsetsError(f"there is no method {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]
