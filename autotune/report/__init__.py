"""Describes how a study is shown: report.html, trials.csv, the terminal and the dashboard."""
