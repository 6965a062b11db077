"""Self-contained HTML pages about a dataset, a run's errors, and a comparison of methods."""

from ..visualization.comparison import compare_page
from .analysis import RunOutput, analysis_page, analyze
from .overview import stats_page

__all__ = ["RunOutput", "analysis_page", "analyze", "compare_page", "stats_page"]
