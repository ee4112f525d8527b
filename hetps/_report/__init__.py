"""report.html: one self-contained page of plots for a run, a sweep or a benchmark.

`series` reduces a run's files to points, `plots` draws them with Matplotlib, and `page` puts the
figures into HTML. `comparison` does the same for the runs of a sweep. A *part* is a piece of HTML.
"""
