"""`hetps study`: whole experiments, from their job files to one report.

A study is a few *parts*, each of which returns its `Table`s. A part makes its choices, such as Nm
or a learning rate, by simulation. The runs that it then reports are real ones if there is a
launcher. The `Runner` keeps every result, so a study goes on where it stopped.
"""
