"""Charts."""

from matplotlib.figure import Figure

from models.charts import MAX_LEGEND, add_legend


def test_every_line_in_a_legend_looks_different():
    axes = Figure().subplots()
    for height in range(MAX_LEGEND):
        axes.plot([height, height])
    add_legend(axes, list(map(str, range(MAX_LEGEND))))
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.get_legend().get_lines()}) == MAX_LEGEND
