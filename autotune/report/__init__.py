"""How a study is shown: report.html, trials.csv, the terminal and the dashboard."""

from autotune.report.page import render_report
from autotune.report.spreadsheet import trials_csv

__all__ = ["render_report", "trials_csv"]
