"""Results as text: one result for the terminal, or several in a Markdown or LaTeX table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core.files import InputError, read_json
from metrics import METRIC_TITLES

Json = dict[str, Any]

DEFAULT_METRICS = ("cap", "ciou@0.3", "auc")
PROTOCOL_KEYS = ("upsample", "threshold", "level", "source_wise", "per_scene", "truth", "seed")
VERSION_1_PROTOCOL = {"version": 1, "upsample": "bilinear"}  # the keys that such results do not store
CELL_WIDTH = 19
RESULT_ROWS = ("model", "dominant_source", "other_source", "centre", "wrong_audio")
LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "–": "--",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def _format_terminal_row(cells: Sequence[str]) -> str:
    return " ".join(cell.ljust(CELL_WIDTH) for cell in cells).rstrip()


def _format_gain_sweep(sweep: Json) -> list[str]:
    """Return the lines of the table of `eval --gain-sweep`."""
    lines = [
        f"Gain sweep: % of {sweep['scenes']:,} duets, as model / untrained model",
        _format_terminal_row(["gain of the source", *(name.replace("_", " ") for name in sweep["model"])]),
    ]
    for index, gain in enumerate(sweep["gains_db"]):
        cells = [f"{gain:+d} dB"]
        for name in sweep["model"]:
            rates = (sweep[row][name][index] for row in ("model", "untrained"))
            cells.append(" / ".join("–" if rate is None else f"{rate:.1f}" for rate in rates))
        lines.append(_format_terminal_row(cells))
    return lines


def _has_unknown_training_clips(result: Json) -> bool:
    return result.get("seen_in_training", 0) is None


def format_result(result: Json) -> str:
    """Return the JSON `result` of `eval` as a terminal table, below its scenes and protocol."""
    scenes = result["scenes"]
    protocol = result["protocol"]
    lines = [
        f"Scenes:   {scenes['name']}, {scenes['scored']:,} of {scenes['listed']:,}; ground truth: {protocol['truth']}",
        f"Protocol: {protocol['text']}",
        _format_terminal_row(["% [95% interval]", *METRIC_TITLES.values(), "sources"]),
    ]
    for row in RESULT_ROWS:
        if scores := result.get(row):
            cells = [row]
            for metric in METRIC_TITLES:
                if metric == "piap" and metric not in scores:  # undefined for single sources
                    cells.append("–")
                    continue
                lower, upper = scores["interval95"][metric]
                cells.append(f"{scores[metric]:5.2f} [{lower:.1f}, {upper:.1f}]")
            lines.append(_format_terminal_row([*cells, f"{scores['sources']:,}"]))
    if sweep := result.get("gain_sweep"):
        lines += _format_gain_sweep(sweep)
    if result.get("checkpoint") and not result["wrong_audio"]:
        lines.append("No wrong-audio control: every scene shares a video or a class with every other scene")
    if detection := result.get("detection"):
        rates = (f"{name.replace('_', ' ')} {rate:.1f}%" for name, rate in detection.items())
        lines.append(f"--sources auto: {', '.join(rates)}")
    if result["empty_truth"]:
        lines.append(f"Skipped {len(result['empty_truth']):,} sources with empty ground truth")
    if skipped := result["skipped"]:
        lines.append(f"Skipped {len(skipped):,} scenes (--json lists all of them):")
        lines += [f"  {entry['cause']}" for entry in skipped[:5]]
    if result.get("seen_in_training"):
        lines.append(f"NOT A TEST SCORE: the model was trained on {result['seen_in_training']:,} of these clips")
    if _has_unknown_training_clips(result):
        lines.append("Cannot check for a leak: this checkpoint's training clips are unknown")
    return "\n".join(lines)


def format_markdown_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return `rows`, of which the first is the header, as a Markdown table above `caption`."""

    def escape_text(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", " ".join(text.split()))

    header, *body = (f"| {' | '.join(map(escape_text, row))} |" for row in rows)
    alignment = "|---" + "|---:" * (len(rows[0]) - 1) + "|"
    return "\n".join([header, alignment, *body, "", escape_text(caption), ""])


def format_latex_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return `rows`, of which the first is the header, as a LaTeX table with `caption`."""

    def escape_text(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))

    header, *body = (" & ".join(map(escape_text, row)) + r" \\" for row in rows)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_text(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\hline",
        header,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
        "",
    ]
    return "\n".join(lines)


def format_metric_cells(scores: Json | None, metrics: Sequence[str] = DEFAULT_METRICS) -> list[str]:
    """Return a table cell for each of `metrics`, with a dash for each that `scores` lacks."""
    return [f"{scores[metric]:.1f}" if scores and metric in scores else "–" for metric in metrics]


def _read_result(path: Path) -> Json:
    result = read_json(path)
    try:
        format_result(result)  # accesses every score
        result["protocol"] = VERSION_1_PROTOCOL | result["protocol"]
        has_rows = result["centre"] and {"model", "wrong_audio"} <= set(result)
        is_complete = has_rows and set(PROTOCOL_KEYS) <= set(result["protocol"])
    except KeyError, TypeError, ValueError, IndexError, AttributeError:
        is_complete = False
    if not is_complete:
        raise InputError(f"{path}: not a result of eval --json")
    return result


def _find_incompatibility(reference: Json, result: Json) -> str | None:
    """Return the reason why `result` is not comparable with `reference`, or None if it is."""
    if result["protocol"]["version"] != reference["protocol"]["version"]:
        versions = f"{result['protocol']['version']}, not {reference['protocol']['version']}"
        return f"its protocol has version {versions}; run eval again for the older result"
    for key in PROTOCOL_KEYS:
        if result["protocol"][key] != reference["protocol"][key]:
            return f"its protocol has {key} {result['protocol'][key]}, not {reference['protocol'][key]}"
    digests = {reference["scenes"].get("digest"), result["scenes"].get("digest")} - {None}  # format 1 has no digest
    has_same_centre = abs(reference["centre"]["cap"] - result["centre"]["cap"]) < 1e-6
    if len(digests) > 1 or reference["scenes"]["scored"] != result["scenes"]["scored"] or not has_same_centre:
        return "it was scored on other scenes ({scored:,} of {name})".format(**result["scenes"])
    return None


def format_comparison_table(
    paths: Sequence[Path], names: Sequence[str], table_format: str, metrics: Sequence[str] = DEFAULT_METRICS
) -> str:
    """Return a "markdown" or "latex" table of `metrics` for the results in `paths` and for their controls."""

    def format_row(title: str, scores: Json | None) -> list[str]:
        return [title, *format_metric_cells(scores, metrics), f"{scores['sources']:,}" if scores else "0"]

    results = [_read_result(path) for path in paths]
    rows = [["Method", *(METRIC_TITLES[metric] for metric in metrics), "Sources"]]
    for path, name, result in zip(paths, names, results, strict=True):
        if "may leave a map empty" in result["protocol"]["text"]:
            raise InputError(f"{path}: was scored under an obsolete protocol that zeroed maps; run eval again")
        if reason := _find_incompatibility(results[0], result):
            raise InputError(f"{path}: not comparable with {paths[0]}: {reason}")
        if result["model"]:
            suffix = " (trained on test clips)" if result.get("seen_in_training") else ""
            if _has_unknown_training_clips(result):
                suffix = " (training clips unknown)"
            rows.append(format_row(name + suffix, result["model"]))
            rows.append(format_row(f"{name}, wrong audio", result["wrong_audio"]))
    rows.append(format_row("Centre guess", results[0]["centre"]))
    protocol = results[0]["protocol"]
    caption = (
        f"{results[0]['scenes']['name']}, against {protocol['truth']}, in percent, with the number of sources scored in"
        f" each row; {protocol['text']}."
    )
    format_table = {"markdown": format_markdown_table, "latex": format_latex_table}[table_format]
    return format_table(rows, caption)
