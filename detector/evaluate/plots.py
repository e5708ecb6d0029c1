"""An evaluation as pictures."""

import io
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from detector.evaluate.report import Evaluation
from detector.predict.fonts import font_families
from detector.text import printable

MAX_NAMED = 20  # classes in the legend: ten colours, solid and dashed
MAX_ROWS = 30  # classes in the confusion matrix
PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}

Draw = Callable[[Figure, Evaluation, str], None]


def render(draw: Draw, result: Evaluation, split: str, kind: str, creator: str) -> bytes:
    """A "png", "svg" or "pdf" file that names its `creator` near its start or its end."""
    file = io.BytesIO()
    fonts = {} if kind == "svg" else {"font.family": font_families(list(result.ap50))}  # SVG holds text
    with rc_context(PLAIN_TEXT | fonts), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 5), layout="constrained")
        draw(figure, result, printable(split))
        figure.savefig(file, format=kind, dpi=150, metadata={"Creator": creator})
    if kind != "pdf":
        return file.getvalue()
    # A PDF's own fields may lie anywhere. A comment just here moves nothing that the file points to.
    body, keyword, end = file.getvalue().rpartition(b"startxref")
    return body + f"%{creator}\n".encode() + keyword + end


def draw_curves(figure: Figure, result: Evaluation, split: str) -> None:
    """Each class's precision against recall. Of many classes, the weakest are named."""
    curves, axes, title = result.curves, figure.subplots(), f"{split}: mAP50 {result.map50:.3f}"
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    axes.grid(alpha=0.3)
    lines, captions = [], []
    for i, (name, curve) in enumerate(sorted(curves.items(), key=lambda item: item[1].all_point())):
        precision = curve.precision.tolist()
        points = [0, *curve.recall.tolist()], [*(precision[:1] or [0]), *precision]
        if i < MAX_NAMED:
            lines += axes.plot(*points, color=f"C{i % 10}", linestyle="-" if i < 10 else "--")
            captions.append(f"{_caption(name)}  {curve.all_point():.3f}")
        else:
            axes.plot(*points, color="0.8", linewidth=0.7, zorder=1)
    heading = "AP50" if len(curves) <= MAX_NAMED else f"AP50, weakest {MAX_NAMED} of {len(curves)}"
    # Captions are set afterwards, as matplotlib hides one that starts with an underscore.
    legend = figure.legend(lines, ["?"] * len(lines), title=heading, loc="outside right upper", fontsize=9)
    for text, caption in zip(legend.get_texts(), captions, strict=True):
        text.set_text(caption)


def draw_f1(figure: Figure, result: Evaluation, split: str) -> None:
    """Precision, recall and F1 of all classes together, against the score threshold."""
    best, axes = result.best, figure.subplots()
    title = f"{split}: F1 {best.f1:.3f} at the best threshold, {best.threshold}"
    axes.set(xlabel="score threshold", xlim=(0, 1), ylim=(0, 1.02), title=title)
    axes.grid(alpha=0.3)
    points = [result.overall.at(threshold) for threshold in sorted([*np.linspace(0, 1, 201), best.threshold])]
    for label in ("precision", "recall", "F1"):
        axes.plot([p.threshold for p in points], [getattr(p, label.lower()) for p in points], label=label)
    axes.axvline(best.threshold, color="0.3", linestyle=":")
    figure.legend(loc="outside right upper")


def draw_confusion(figure: Figure, result: Evaluation, split: str) -> None:
    """The confusion matrix. Of many classes, those with the fewest errors share a row and a column."""
    errors: Counter[str | None] = Counter()
    for (true, found), count in result.confusion.items():
        errors.update(dict.fromkeys((true, found), count * (true != found)))
    names = [name for name in result.ap50 if name in errors]
    rest = set(sorted(names, key=lambda name: -errors[name])[MAX_ROWS - 1 :] if len(names) > MAX_ROWS else ())
    places: dict[str | None, int] = {name: i for i, name in enumerate(n for n in names if n not in rest)}
    captions = [_caption(name) for name in names if name not in rest]
    places |= dict.fromkeys(rest, len(places)) | {None: -1}
    captions += [f"({len(rest)} other classes)"] * bool(rest) + ["(background)"]
    size = len(captions)
    counts = np.zeros((size, size), np.int64)
    for (true, found), count in result.confusion.items():
        counts[places[true], places[found]] += count
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)

    cell = max(0.35, 0.08 * len(str(counts.max())), 3.5 / size)
    margin = 1 + 0.1 * max(len(line) for caption in captions for line in caption.split("\n"))
    figure.set_size_inches(size * cell + margin + 1, size * cell + margin)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the row", shrink=0.6)
    axes.set(xlabel="found", ylabel="true", title=f"{split}: scores of {result.best.threshold} or more")
    axes.set_xticks(range(size), captions, rotation=90)
    axes.set_yticks(range(size), captions)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=9)


PICTURES = {"--plot": draw_curves, "--f1-plot": draw_f1, "--confusion-matrix": draw_confusion}


def _caption(name: str) -> str:
    """At most two lines. Of a longer name both ends are kept, as either may tell it from the others."""
    text = printable(name)
    text = text if len(text) <= 60 else f"{text[:30]}…{text[-29:]}"
    lines = textwrap.wrap(text, 30)
    return "\n".join(lines if len(lines) <= 2 else [text[:30], text[30:]])
