"""report.html: one self-contained page of plots."""
