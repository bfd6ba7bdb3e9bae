"""The HTML page of ``compare`` and ``report``.

`timeline` puts the rows of either command into arrays, and `tensors` says which of them are the
same tensor at different steps. `onset` finds where a growth began. `ranges` reduces the rows to
what the charts can show, `cells` writes the table, and `kinds` tells weights from gradients and
activations. `render` puts it all into ``page.html`` with the style and the scripts, so that the
page is one file.
"""
