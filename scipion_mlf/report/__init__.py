"""Figures and text summaries of job results, and the report.html that contains them."""
