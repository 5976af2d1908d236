"""Cuts a finding's source lines into the pieces that the page shows."""

from dataclasses import dataclass

from stepdoctor.findings import Finding, Related

_LONGEST_PIECE = 160


@dataclass
class Quote:
    file: str
    line: int
    before: str
    marked: str
    after: str
    label: str
    is_cause: bool


def quote_sources(finding: Finding, most_related: int) -> list[Quote]:
    """The finding's own file first, and each file's lines in order."""
    places: list[Finding | Related] = [finding] if finding.source or finding.label else []
    places += finding.related[:most_related]
    quotes = []
    for place in places:
        if place.file is None or place.line is None:
            continue
        source = place.source.rstrip()
        start, end = place.span or (len(source) - len(source.lstrip()), len(source))
        # Indentation would fill a phone's screen.
        before, marked, after = source[:start].lstrip(), source[start:end], source[end:]
        pieces = _shorten(before[::-1])[::-1], _shorten(marked), _shorten(after)
        quotes.append(Quote(place.file, place.line, *pieces, place.label, place is finding))
    return sorted(quotes, key=lambda quote: (quote.file != finding.file, quote.file, quote.line))


def _shorten(piece: str) -> str:
    return piece if len(piece) <= _LONGEST_PIECE else piece[:_LONGEST_PIECE] + "…"
