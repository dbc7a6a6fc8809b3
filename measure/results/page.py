"""Results as one HTML file that needs no other."""

from importlib.resources import files

import jinja2

from kvfill.measure.results.layout import Page, Table, shown
from kvfill.measure.results.ranking import Ranking


def to_html(page: Page, ranking: Ranking) -> str:
    results = ranking.results
    fields = [
        each.provenance.model_dump(exclude={"serve_args", "serve_note"})
        for each in results.values()
    ]
    rows = {key: [shown(each[key]) for each in fields] for key in fields[0]}
    differs = {key: row for key, row in rows.items() if len(set(row)) > 1}
    differences = list(zip(results, *differs.values(), strict=True))
    tables = [section.table for section in page.sections.values()]
    source = files("kvfill.measure.results").joinpath("report.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source, autoescape=True)
    return template.render(
        **page._replace(notes=[*page.notes, *ranking.left_out])._asdict(),
        ranking=ranking if len(results) + len(ranking.failures) > 1 else None,
        warnings=ranking.warnings,
        differences=Table(["", *differs], differences, len(differs) + 1),
        meanings={key: text for table in tables for key, text in table.meanings.items()},
        provenance={
            key: row[0] for key, row in rows.items() if key not in differs and row[0] != "-"
        },
    )
