"""Small made-up run folders, and readers of their pages."""

import base64
import json
import re
from collections import Counter
from xml.etree import ElementTree

import tomli_w

from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import ClientRow, RoundRow
from dtfl_flower.records.tables import append_bytes, table_bytes
from dtfl_flower.report.page import write_run_report

CURVE = ((10, 0.2), (20, 0.5), (30, 0.8))
INVITATIONS = ((1, "a", 0.9, "completed"), (1, "b", 0.3, "late"), (2, "a", 0.9, "completed"))


def make_run(folder, time_s=None, *, curve=CURVE, invited=INVITATIONS, notes=None, **settings):
    """Write a run. `curve` holds (clock_s, accuracy); `invited` (round, device, p, outcome)."""
    folder.mkdir(parents=True)
    config = {"strategy": "twin", "seed": 0, "fleet": "synthetic", "target-accuracy": 0.8}
    config |= {key.replace("_", "-"): value for key, value in settings.items()}
    (folder / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    rounds = [
        RoundRow(n, clock_s, 1, 1, 1, accuracy, 1, 1, 1, 1, 0, 9, (notes or {}).get(n, ""))
        for n, (clock_s, accuracy) in enumerate(curve, start=1)
    ]
    clients = [ClientRow(n, d, p, 0.25, 0.5, 1, o, 1, 1, 0, 1, 1, 0) for n, d, p, o in invited]
    append_bytes(
        folder / "rounds.csv", table_bytes([row[:-1] for row in (RoundRow._fields, *rounds)])
    )
    append_bytes(folder / "clients.csv", table_bytes([ClientRow._fields, *clients]))
    summary = {
        "format_version": 1,
        "rounds": len(curve),
        "clock_s": time_s or curve[-1][0],
        "time_to_target_s": time_s,
        "final_accuracy": curve[-1][1],
        "worst_class_accuracy": 0.4,
        "lost_share": 0.25,
        "energy_j": 1500.0,
        "fairness": 0.5,
        "bytes_up": 2_000_000,
        "bytes_down": 3_000_000,
        "outcomes": Counter(client.outcome for client in clients),
    }
    (folder / "summary.json").write_text(json.dumps(summary))
    return Run(folder)


def page_of(run):
    write_run_report(run)
    return (run.folder / "report.html").read_text(encoding="utf-8")


def figure_texts(page):
    svgs = (base64.b64decode(each) for each in re.findall(r"svg\+xml;base64,([^\"]+)", page))
    return [e.text for svg in svgs for e in ElementTree.fromstring(svg).findall(".//{*}text")]


def add_table(run, name, rows):
    append_bytes(run.folder / name, table_bytes([COLUMNS[name].split(), *rows]))
    return run


COLUMNS = {
    "payments.csv": "round device quality reported_cost audited_cost reputation payment flagged "
    "accepted behaviour true_cost",
    "hierarchy.csv": "round device edge frequency_ghz importance queue_j energy_j budget_j "
    "latency_s x_m y_m",
    "edges.csv": "edge x_m y_m",
}
PAYMENTS = (
    (1, "a", 1.0, 2, 2.5, 1.0, 50, 0, 1, "honest", 2),
    (1, "b", 0.5, 4, 4.5, 1.0, 40, 1, 1, "honest", 4),
    (1, "c", 0.5, 9, 3.5, 0.5, 10, 1, 1, "inflating", 3),
    (1, "d", 0.2, 9, 1.5, 0.3, 0, 1, 0, "free-riding", 1),
    (2, "a", 1.0, 2, 2.5, 1.0, 60, 0, 1, "honest", 2),
    (2, "c", 1.0, 4, 4.5, 0.7, 40, 0, 1, "honest", 4),
)
