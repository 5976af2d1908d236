"""Decides which findings are told: one for each mistake, root cause first."""

from collections.abc import Collection, Iterable, Mapping

from stepdoctor.findings.report import Finding

EVERYTHING_LATER = "*"
"""In a rule's `explains`: whatever is found after it, as nothing that follows a NaN is news."""

_MOST_PER_RULE = 3
_RANK = {"error": 0, "warning": 1, "note": 2}

_Key = tuple[str, str | None, int | None]


class Ledger:
    def __init__(self, explains: Mapping[str, Collection[str]]) -> None:
        """`explains` maps a rule to the rules whose findings are its consequences."""
        self._explains = explains
        self._entries: dict[_Key, Finding] = {}
        self._ignored: set[_Key] = set()
        self._verdicts: dict[str, set[_Key]] = {}
        self.has_changed = False
        """Since `standing` was last asked."""

    def add(self, finding: Finding, *, ignored: bool) -> None:
        """Record a finding, or count it again. An ignored one still hides its consequences."""
        key = _key(finding)
        known = self._entries.get(key)
        self.has_changed = True
        if known is None:
            peers = [f for f in self._entries.values() if f.rule == finding.rule]
            peers = [f for f in peers if f.is_alarm == finding.is_alarm]
            if len([f for f in peers if _key(f) not in self._ignored]) < _MOST_PER_RULE:
                self._entries[key] = finding
        elif _RANK[finding.severity] < _RANK[known.severity]:
            finding.count += known.count
            self._entries[key] = finding
        else:
            known.count += finding.count
        if ignored:
            self._ignored.add(key)

    def revise(self, rule: str, verdicts: Iterable[tuple[Finding, bool]]) -> None:
        """Replace a rule's verdicts on the run so far: later steps may overturn them."""
        earlier = {key: self._entries.pop(key, None) for key in self._verdicts.pop(rule, ())}
        self.has_changed |= bool(earlier)
        for finding, ignored in verdicts:
            key = _key(finding)
            if known := self._entries.get(key):  # Found as it happened; this is the full count.
                if finding.count > known.count:
                    known.count, known.evidence[: len(finding.evidence)] = (
                        finding.count,
                        finding.evidence,
                    )
                continue
            if (told := earlier.get(key)) and told.severity == finding.severity:
                vars(told).update(vars(finding))
                finding = told
            self.add(finding, ignored=ignored)
            self._verdicts.setdefault(rule, set()).add(key)

    def standing(self) -> list[Finding]:
        self.has_changed = False
        entries = sorted(self._entries.values(), key=lambda f: (not f.is_alarm, f.step))
        causes = [f for f in entries if not any(self._accounts_for(c, f) for c in entries)]
        by_line: dict[object, Finding] = {}
        for finding in sorted(causes, key=lambda f: _RANK[f.severity]):
            if _key(finding) not in self._ignored:
                line = (finding.file, finding.line) if finding.line else finding.rule
                by_line.setdefault(line, finding)
        return [f for f in causes if any(f is kept for kept in by_line.values())]

    def _accounts_for(self, cause: Finding, effect: Finding) -> bool:
        if cause is effect or not cause.is_alarm:
            return False
        consequences = self._explains[cause.rule]
        if effect.rule in consequences:
            return True
        follows = effect.step > cause.step and cause.rule not in self._explains[effect.rule]
        return EVERYTHING_LATER in consequences and cause.severity == "error" and follows


def _key(finding: Finding) -> _Key:
    return finding.rule, finding.file, finding.line
