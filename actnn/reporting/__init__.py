"""The report of a step, and the forms that it takes."""

from actnn.reporting.report import Report

__all__ = ["Report"]
