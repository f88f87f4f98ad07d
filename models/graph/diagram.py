"""A picture of a model's graph."""

from pathlib import Path

from matplotlib.figure import Figure

from models.charts import name_ticks, save
from models.graph.graph import IMAGE, Graph


def draw_graph(graph: Graph, path: Path) -> None:
    """Save a picture of a graph, with a row for the trunk and for each head.

    A dot is a layer, placed by its depth, and a square is an output.
    """
    rows = {index: row for row, task in enumerate(graph.tasks, start=1) for index in graph.head(task)}
    rows |= dict.fromkeys(graph.trunk, 0)
    inputs = {index: [max(source, 0) for source in graph.nodes[index].inputs if source != IMAGE] for index in rows}
    points: dict[int, tuple[int, int]] = {}
    row_lengths = dict.fromkeys(rows.values(), 0)
    for index, row in sorted(rows.items()):
        row_lengths[row] = 1 + max([row_lengths[row], *(points[source][0] for source in inputs[index])])
        points[index] = (row_lengths[row], row)

    size = (min(4 + max(row_lengths.values()) * 0.12, 40), 1.5 + 0.6 * len(row_lengths))
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    outputs = {index for task in graph.tasks for index in graph.sections_of(task)}
    for index, (column, row) in points.items():
        colour = f"C{row}"
        for source in inputs[index]:
            source_column, source_row = points[source]
            bend = -0.4 if source_row == row and column - source_column > 1 else 0
            style = {"arrowstyle": "-", "color": colour, "lw": 0.7, "connectionstyle": f"arc3,rad={bend}"}
            axes.annotate("", points[index], points[source], arrowprops=style | {"shrinkA": 0, "shrinkB": 0})
            if source_row != row:
                axes.annotate(str(source), points[source], (0, 7), textcoords="offset points", ha="center", size=8)
        is_output = index in outputs
        axes.plot(column, row, "s" if is_output else "o", color=colour, markersize=8 if is_output else 3)
    axes.set(xticks=[], ylim=(len(graph.tasks) + 0.6, -0.8), frame_on=False)
    name_ticks(axes.yaxis, ["trunk", *graph.tasks])
    save(figure, path)
