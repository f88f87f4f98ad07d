"""A picture of a model's graph."""

from pathlib import Path

from matplotlib.figure import Figure

from models.charts import name_ticks, save
from models.graph.graph import Graph


def draw_graph(graph: Graph, path: Path) -> None:
    """A row for the trunk and for each head. A dot is a layer, placed by its depth; a square is an output."""
    rows = {index: row for row, task in enumerate(graph.tasks, start=1) for index in graph.head(task)}
    rows |= dict.fromkeys(graph.trunk, 0)
    places: dict[int, tuple[int, int]] = {}
    ends = dict.fromkeys(rows.values(), 0)
    for index in sorted(rows):
        inputs = [max(source, 0) for source in graph.nodes[index].inputs if source != -1]
        ends[rows[index]] = 1 + max([ends[rows[index]], *(places[source][0] for source in inputs)])
        places[index] = (ends[rows[index]], rows[index])

    figure = Figure((min(4 + max(ends.values()) * 0.12, 40), 1.5 + 0.6 * len(ends)), layout="constrained")
    axes, outputs = figure.subplots(), {index for task in graph.tasks for index in graph.sections_of(task)}
    for index, place in places.items():
        node, colour = graph.nodes[index], f"C{place[1]}"
        for source in (max(source, 0) for source in node.inputs if source != -1):
            is_skip = places[source][1] == place[1] and place[0] - places[source][0] > 1
            style = {"arrowstyle": "-", "color": colour, "lw": 0.7, "connectionstyle": f"arc3,rad={-0.4 * is_skip}"}
            axes.annotate("", place, places[source], arrowprops=style | {"shrinkA": 0, "shrinkB": 0})
            if places[source][1] != place[1]:
                axes.annotate(str(source), places[source], (0, 7), textcoords="offset points", ha="center", size=8)
        is_output = index in outputs
        axes.plot(*place, "s" if is_output else "o", color=colour, markersize=8 if is_output else 3)
    axes.set(xticks=[], ylim=(len(graph.tasks) + 0.6, -0.8), frame_on=False)
    name_ticks(axes.yaxis, ["trunk", *graph.tasks])
    save(figure, path)
