"""The page's Jinja template. It is Python because Flower's app bundle drops .html files."""

PAGE = """\
{% macro show(table, kind) %}
<div class="scroll"><table class="{{ kind }}">
<thead><tr>
{% for cell in table.header %}
<th{% if loop.index0 in table.text_columns %} class="text"{% endif %}>{{ cell }}</th>
{% endfor %}
</tr></thead>
<tbody>
{% for row in table.rows %}
<tr>
{% for cell in row %}
<td{% if loop.index0 in table.text_columns %} class="text"{% endif %}>{{ cell }}</td>
{% endfor %}
</tr>
{% endfor %}
</tbody>
</table></div>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff;
  max-width: 78rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; margin-bottom: 1rem; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem; break-after: avoid; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: .8rem;
  font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .35rem; text-align: right; border-bottom: 1px solid #e2e2e2; }
th { vertical-align: bottom; border-bottom-color: #1b1b1b; }
td { white-space: nowrap; vertical-align: top; }
.text { text-align: left; white-space: normal; }
.details td { overflow-wrap: anywhere; min-width: 7rem; }
figure { margin: 0; break-inside: avoid; }
img { display: block; width: 100%; max-width: 58rem; }
figcaption, .small { color: #555; font-size: .85rem; max-width: 58rem; }
.left-out { border-left: 4px solid #D55E00; background: #fdf3ec; padding: .5rem 1rem;
  margin: 1rem 0; }
.left-out ul { margin: .2rem 0; max-height: 14rem; overflow-y: auto; }
code { background: #f1f1f1; padding: .1rem .3rem; border-radius: 3px; font-size: .85rem;
  display: inline-block; margin: .1rem 0; }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{{ show(main_table, "results") }}
<p class="small">{{ remarks | join(" ") }}
{% if tuning_runs %}Runs that served only for tuning are not used ({{ tuning_runs }}).{% endif %}
</p>
{% if left_out %}
<div class="left-out"><strong>Left out of every table and figure</strong>
<ul>
{% for name, reason in left_out %}
<li>{{ name }} ({{ reason }})</li>
{% endfor %}
</ul></div>
{% endif %}
{% for name, chart, svg in charts %}
<h2 id="{{ name }}">{{ chart.title }}</h2>
<figure>
<img alt="{{ chart.title }}" src="data:image/svg+xml;base64,{{ svg }}">
<figcaption>{{ chart.caption }}</figcaption>
</figure>
{% endfor %}
{% if notes.rows %}
<h2 id="notes">Notes from the rounds</h2>
{{ show(notes, "details") }}
{% if more_notes %}
<p class="small">{{ more_notes }} more notes are in the note column of rounds.csv.</p>
{% endif %}
{% endif %}
<h2 id="settings">Settings that differ from the defaults</h2>
{% if shared_settings %}
<p>{% for setting in shared_settings %}<code>{{ setting }}</code> {% endfor %}</p>
{% elif runs.header | length < 3 %}
<p>None.</p>
{% endif %}
{{ show(runs, "details") }}
</body>
</html>
"""
