"""Generates the dashboards, and the parts of the chart that follow from other files."""
