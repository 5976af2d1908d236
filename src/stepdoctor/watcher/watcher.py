"""Hands facts to the rules, and keeps the report of what they find."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stepdoctor.facts import Place
from stepdoctor.findings import Finding, Related, Report, Sample
from stepdoctor.findings.ledger import Ledger
from stepdoctor.patching import Patches
from stepdoctor.patching.frames import claim_as_users
from stepdoctor.rules import all_rules
from stepdoctor.rules.rule import Diagnosis, Rule
from stepdoctor.watcher.ignoring import is_ignored_at
from stepdoctor.watcher.layers import layer_gradients
from stepdoctor.watcher.memory import summarise_memory
from stepdoctor.watcher.settings import Settings, known_rules

if TYPE_CHECKING:
    from stepdoctor.observe.observer import Observer

_NO_STEP = "no training step: no backward() or optimizer's step() was completed in this process"


class Watcher:
    def __init__(
        self,
        settings: Settings,
        on_finding: Callable[[Finding], None] | None = None,
        on_step: Callable[[int], None] | None = None,
    ) -> None:
        """`on_finding` hears of each new finding once.

        `on_step` gets the count after each step: at once when it is a power of two or
        `settings.last_step`, and otherwise perhaps a few dozen steps late.
        """
        self.report = Report()
        self._settings = settings
        self._on_finding = on_finding
        self._on_step = on_step
        self._patches = Patches()
        self._observer: Observer | None = None
        self._folder = os.getcwd() + os.sep
        self._ledger = Ledger({name: rule.explains for name, rule in all_rules().items()})
        self._told: set[tuple[object, ...]] = set()
        self._is_closed = False
        self._listeners: dict[str, list[tuple[Rule, Any]]] = {}
        for rule in (kind() for kind in all_rules().values()):
            for topic in rule.topics():
                self._listeners.setdefault(topic, []).append((rule, getattr(rule, f"on_{topic}")))

    def start(self) -> None:
        """Attach now, or when torch is imported."""
        if self._settings.entry:
            claim_as_users(self._settings.entry)
        self._patches.when_imported("torch", self._attach)

    def _attach(self, torch: object) -> None:
        settings = self._settings
        try:
            from stepdoctor.observe.observer import Observer, environment
            from stepdoctor.observe.schedule import Schedule

            schedule = Schedule(settings.trace_at, settings.trace_all, settings.last_step)
            self._observer = Observer(self, schedule, settings.save_failure)
            self._patches.callback(self._observer.detach)
            self._observer.attach()
            self.report.environment |= environment()
        except Exception as error:
            self._patches.close()
            self._observer = None
            self.disable("all observers", error)

    def crashed(self, error: BaseException) -> None:
        """Examine an exception that ended the script, cell or test."""
        if self._observer and isinstance(error, Exception):
            self._observer.scene.run("post-mortem", self._observer.crashed, error)

    def resume(self) -> None:
        """New code is about to run: trace afresh."""
        if self._observer:
            self._observer.scene.run("schedule", self._observer.resume)

    def settle(self, *, finished: bool = True) -> None:
        """Give the verdicts that wait for the end of a run, and go on watching."""
        if observer := self._observer:
            observer.scene.run("final checks", lambda: observer.settle(finished=finished))
            observer.scene.run("summary", self._summarise)
        self.report.unwatched = [what for what in self.report.unwatched if what != _NO_STEP]
        if not self.report.steps and not self.report.disabled:
            self.blind_to(_NO_STEP)

    def close(self, *, finished: bool = True) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self.settle(finished=finished)
            finally:
                self._patches.close()
                self._observer = None

    def _summarise(self) -> None:
        from stepdoctor.observe.observer import environment

        assert self._observer is not None
        self.report.steps = self._observer.clock.steps
        self.report.history = [Sample(**asdict(p)) for p in self._observer.history.points()]
        self.report.layers = layer_gradients(self._observer.clock.optimizers) or self.report.layers
        self.report.environment |= environment()
        summarise_memory(self.report, self._observer.devices, self._path)

    # What observers call.

    def tell(self, topic: str, fact: object) -> None:
        has_answer = False
        for rule, listen in self._listeners.get(topic, ()):
            try:
                said = listen(fact)
                if said is None:
                    continue
                diagnoses = self._converse(said)
                if diagnoses or topic == "review":
                    has_answer = True
                    self._record(rule, diagnoses, is_verdict=topic == "review")
            except Exception as error:
                self._retire(rule, error)
        if topic == "crash" and not has_answer:
            self.tell("unexplained_crash", fact)
        if self._ledger.has_changed:
            self._publish()

    def may_lag(self) -> bool:
        """May uneventful steps be told late? Not while each one's RNG state must be kept."""
        return self._settings.save_failure is None

    def stepped(self, steps: int) -> None:
        self.report.steps = steps
        assert self._observer is not None
        if saver := self._observer.saver:
            self._observer.scene.run("--save-failure", saver.step_begins)
        if self._on_step:
            self._observer.scene.run("progress", self._on_step, steps)

    def disable(self, part: str, error: Exception) -> None:
        self.report.disabled.append(f"{part}: {type(error).__name__}: {error}"[:300])
        if os.environ.get("STEPDOCTOR_DEBUG"):
            import traceback

            traceback.print_exception(error)

    def blind_to(self, what: str) -> None:
        if what not in self.report.unwatched:
            self.report.unwatched.append(what)

    def _converse(self, said: Generator[Any, Any, None]) -> list[Diagnosis]:
        """Collect a rule's diagnoses, answering its requests on the way."""
        diagnoses: list[Diagnosis] = []
        answer = None
        while True:
            try:
                item = said.send(answer)
            except StopIteration:
                return diagnoses
            if isinstance(item, Diagnosis):
                diagnoses.append(item)
                answer = None
            else:
                answer = self._observer.answer(item) if self._observer else None

    def _retire(self, rule: Rule, error: Exception) -> None:
        self._listeners = {
            topic: [entry for entry in entries if entry[0] is not rule]
            for topic, entries in self._listeners.items()
        }
        self.disable(rule.name, error)

    def _record(self, rule: Rule, diagnoses: Iterable[Diagnosis], *, is_verdict: bool) -> None:
        findings = [(self._finding(rule, d), self._is_ignored(rule, d)) for d in diagnoses]
        if is_verdict:
            self._ledger.revise(rule.name, findings)
        else:
            for finding, ignored in findings:
                self._ledger.add(finding, ignored=ignored)

    def _is_ignored(self, rule: Rule, diagnosis: Diagnosis) -> bool:
        by_comment = diagnosis.place is not None and is_ignored_at(diagnosis.place, rule.name)
        return by_comment or rule.name in self._settings.ignore

    def _finding(self, rule: Rule, diagnosis: Diagnosis) -> Finding:
        place = diagnosis.place
        now = self._observer.scene.step if self._observer else 0
        shown = {(place.file, place.line)} if place else set()
        related = []
        for other, label in diagnosis.related:
            if other is not None and (other.file, other.line) not in shown:
                shown.add((other.file, other.line))
                related.append(
                    Related(self._path(other), other.line, label, other.text, other.span)
                )
        return Finding(
            rule=rule.name,
            family=rule.family,
            severity=diagnosis.severity,
            step=now if diagnosis.step is None else diagnosis.step,
            count=diagnosis.count,
            file=self._path(place) if place else None,
            line=place.line if place else None,
            message=diagnosis.message,
            evidence=[line for line in diagnosis.evidence if line],
            fix=diagnosis.fix,
            related=related,
            label=diagnosis.label,
            source=place.text if place else "",
            span=place.span if place else None,
        )

    def _path(self, place: Place) -> str:
        return place.file.removeprefix(self._folder)

    def _publish(self) -> None:
        self.report.findings[:] = self._ledger.standing()
        for finding in list(self.report.findings):
            key = finding.rule, finding.file, finding.line, finding.severity
            if key in self._told or self._observer is None:
                continue
            self._told.add(key)
            run, saver = self._observer.scene.run, self._observer.saver
            run("summary", self._summarise)
            if (
                saver
                and finding.severity == "error"
                and (path := run("--save-failure", saver.save))
            ):
                finding.evidence.append(f"the batch, weights and RNG state are saved in {path}")
            if self._on_finding:
                run("output", self._on_finding, finding)


@contextmanager
def watch(
    *,
    ignore: Iterable[str] = (),
    trace_at: int | Literal["all"] | None = None,
    save_failure: str | os.PathLike[str] | None = None,
) -> Iterator[Report]:
    """Watch the training in this block. The report fills as it runs, and is complete after it.

    The options are those of `stepdoctor run`. Nothing is printed, and exceptions pass through.
    """
    if trace_at not in (None, "all") and not (isinstance(trace_at, int) and trace_at >= 0):
        raise ValueError(f"trace_at must be a step number or 'all', not {trace_at!r}")
    settings = Settings.from_pyproject(Path.cwd())
    watcher = Watcher(
        replace(
            settings,
            ignore=settings.ignore | known_rules([ignore] if isinstance(ignore, str) else ignore),
            trace_at=frozenset([trace_at] if isinstance(trace_at, int) else ()),
            trace_all=trace_at == "all",
            save_failure=Path(save_failure).absolute() if save_failure else None,
        )
    )
    watcher.start()
    try:
        yield watcher.report
    except BaseException as error:
        watcher.crashed(error)
        watcher.close(finished=False)
        raise
    finally:
        watcher.close()
